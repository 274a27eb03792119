//! The spool's files. Everything here blocks on the disk.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Instant,
};

use thimble_model::names::random_id;

const MAX_FILE: u64 = 4 << 20;

pub struct SpoolFiles {
    directory: PathBuf,
    open: Option<(File, Batch)>,
    /// Oldest first.
    sealed: Vec<Batch>,
    next_order: u64,
}

/// One file of the spool, named `ORDER-ID.jsonl`, or `ORDER-WRITER+NAME` if it was first another spool's.
#[derive(Clone)]
pub struct Batch {
    pub name: String,
    pub bytes: u64,
    pub begun: Instant,
}

impl Batch {
    /// The writer that may have shipped a part of it, and its name there.
    pub fn origin(&self) -> Option<(&str, &str)> {
        self.name.split_once('-')?.1.split_once('+')
    }
}

impl SpoolFiles {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let mut files = Self { directory: directory.to_owned(), open: None, sealed: Vec::new(), next_order: 0 };
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if let Some(order) = name.split_once('-').and_then(|(order, _)| order.parse::<u64>().ok()) {
                files.next_order = files.next_order.max(order + 1);
                files.sealed.push(Batch { name, bytes: entry.metadata()?.len(), begun: Instant::now() });
            }
        }
        files.sealed.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// Every file, oldest first. The one that still takes records comes last.
    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.sealed.iter().chain(self.open.as_ref().map(|(_, batch)| batch))
    }

    fn new_batch(&mut self, rest_of_name: &str, bytes: u64) -> Batch {
        let name = format!("{:020}-{rest_of_name}", self.next_order);
        self.next_order += 1;
        Batch { name, bytes, begun: Instant::now() }
    }

    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let (mut file, mut batch) = if let Some(open) = self.open.take() {
            open
        } else {
            let batch = self.new_batch(&format!("{}.jsonl", random_id()), 0);
            (File::create_new(self.directory.join(&batch.name))?, batch)
        };
        // After a failure the file is sealed, so half a line can only be its last, and is ignored.
        let written = file.write_all(lines);
        batch.bytes += lines.len() as u64;
        if written.is_ok() && batch.bytes < MAX_FILE {
            self.open = Some((file, batch));
        } else {
            self.sealed.push(batch);
        }
        written
    }

    /// The file to ship next, which takes no more records, and whether it is the last.
    pub fn seal_oldest(&mut self) -> Option<(Batch, bool)> {
        let is_last = self.sealed.is_empty();
        if is_last {
            self.seal();
        }
        Some((self.sealed.first()?.clone(), is_last))
    }

    fn seal(&mut self) {
        self.sealed.extend(self.open.take().map(|(_, batch)| batch));
    }

    pub fn add_whole(&mut self, rest_of_name: &str, lines: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(lines)?;
        // Files are shipped in the order of their names, after a restart too.
        self.seal();
        let batch = self.new_batch(rest_of_name, lines.len() as u64);
        file.persist(self.directory.join(&batch.name))?;
        self.sealed.push(batch);
        Ok(())
    }

    pub fn remove(&mut self, batch: &Batch) -> io::Result<()> {
        fs::remove_file(self.directory.join(&batch.name))?;
        self.sealed.retain(|other| other.name != batch.name);
        Ok(())
    }
}
