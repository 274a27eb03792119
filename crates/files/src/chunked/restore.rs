//! Writes parts into a directory: all of an archive, or what differs from the files that are there.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use bytes::Bytes;
use thimble_proto::{
    Result,
    internal::{Entry, EntryKind, Part, Root, transfer_request::Put},
};

use super::{
    cache::{Cache, Fingerprint, Fingerprinter},
    chunk::{self, pieces_of},
    directories::{Directories, remove_all},
    jobs::{Jobs, Spawn},
    listing, malformed, next_chunk,
};
use crate::{
    confine::{self, Dir, Kind, Meta, Stamp},
    error::At,
    limits, path,
};

/// A part that has been written, with its fingerprint if all of it was.
type Written = (Option<Fingerprint>, Part);

pub struct Restorer {
    root: Root,
    directories: Directories,
    jobs: Jobs<Option<Written>>,
    written: Vec<Written>,
}

/// An entry to write. For a directory that has been done.
struct Planned {
    entry: Entry,
    dir: Arc<Dir>,
    /// Where its content begins in that of its part.
    offset: usize,
    /// For a hard link: the directory of the file that it is to be linked to.
    target_dir: Option<Arc<Dir>>,
}

impl Restorer {
    pub fn new(root: Root, top: &Path, spawn: Spawn) -> Result<Self> {
        Ok(Self { root, directories: Directories::new(top)?, jobs: Jobs::new(spawn), written: Vec::new() })
    }

    /// Removals come before any [`Self::put`].
    pub fn remove(&mut self, path: &[u8]) -> Result<()> {
        if !listing::is_plain_path(path) {
            return Err(malformed("a path is not valid"));
        }
        Ok(self.directories.remove(path).at(&self.path_of(path))?)
    }

    /// Takes one chunk from `contents` for each of the part's pieces.
    pub fn put(&mut self, put: &Put, contents: &mut dyn Iterator<Item = Result<Bytes>>) -> Result<()> {
        let sent = put.part.as_ref().ok_or_else(|| malformed("a part is missing"))?;
        // A slice would keep the whole message in memory for as long as the cache has the part.
        let part = Part {
            root: self.root.into(),
            listing: Bytes::copy_from_slice(&sent.listing),
            pieces: Bytes::copy_from_slice(&sent.pieces),
        };
        let entries = listing::decode(&put.listing)?;
        let is_whole = put.only.is_empty();
        if entries.iter().any(is_hard_link) {
            // A hard link needs its file to have been written.
            self.await_jobs()?;
        }
        let planned = self.plan(entries, &put.only)?;
        let piece_count = pieces_of(&part).count();
        if piece_count > 1 {
            let [file] = &planned[..] else { return Err(malformed("a large file is not alone in its part")) };
            let fingerprint = self.write_large_file(file, piece_count, contents)?;
            self.written.push((Some(fingerprint), part));
            return Ok(());
        }
        let piece = if piece_count == 1 { Some(next_chunk(contents)?) } else { None };
        let root = self.root;
        self.jobs.start(move || {
            let fingerprint = write_run(root, &planned, piece.as_deref())?;
            Ok(Some((is_whole.then_some(fingerprint), part)))
        });
        self.await_excess_jobs()
    }

    /// Returns what the next scan need not read.
    pub fn finish(mut self) -> Result<Cache> {
        self.await_jobs()?;
        self.directories.finish()?;
        // Nothing else writes until now.
        let now = SystemTime::now();
        let reliable = |fingerprint: Fingerprint| fingerprint.is_reliable(now).then_some(fingerprint.hash);
        Ok(Cache(self.written.into_iter().map(|(fingerprint, part)| (fingerprint.and_then(reliable), part)).collect()))
    }

    /// Makes the directories, which later parts need at once.
    fn plan(&mut self, entries: Vec<Entry>, only: &[u32]) -> Result<Vec<Planned>> {
        let mut planned = Vec::with_capacity(entries.len());
        let mut end: usize = 0;
        for (index, entry) in (0..).zip(entries) {
            let offset = end;
            end = end.saturating_add(entry.size.try_into().unwrap_or(usize::MAX));
            if !only.is_empty() && !only.contains(&index) {
                continue;
            }
            let target_dir = is_hard_link(&entry).then(|| self.directories.parent_of(&entry.target).ok()).flatten();
            let target_dir = target_dir.map(|(dir, _)| dir);
            let made = if entry.kind() == EntryKind::Directory { self.directories.make(&entry) } else { Ok(()) };
            let dir = match made.and_then(|()| self.directories.parent_of(&entry.path)) {
                Ok((dir, _)) => dir,
                Err(error) => Err(error).at(&self.path_of(&entry.path))?,
            };
            planned.push(Planned { entry, dir, offset, target_dir });
        }
        Ok(planned)
    }

    fn write_large_file(
        &mut self,
        planned: &Planned,
        piece_count: usize,
        contents: &mut dyn Iterator<Item = Result<Bytes>>,
    ) -> Result<Fingerprint> {
        let path = Arc::new(planned.path());
        let mut fingerprinter = Fingerprinter::new(self.root);
        if let Some(stamp) = planned.link_to_target() {
            (0..piece_count).try_for_each(|_| next_chunk(contents).map(drop))?;
            fingerprinter.add(&planned.entry, Some(stamp));
            return Ok(fingerprinter.finish());
        }
        let file = Arc::new(planned.create().at(&path)?);
        let mut end = 0;
        for _ in 0..piece_count {
            let piece = next_chunk(contents)?;
            let offset = end;
            end += chunk::content_size(&piece)? as u64;
            let file = file.clone();
            let path = path.clone();
            self.jobs.start(move || {
                write_leaving_holes(&file, &chunk::decompress(&piece)?, offset).at(&path)?;
                Ok(None)
            });
            self.await_excess_jobs()?;
        }
        self.await_jobs()?;
        if end != planned.entry.size {
            return Err(malformed("a file's pieces do not add up to its size"));
        }
        let stamp = file.set_len(end).and_then(|()| planned.complete(&file)).at(&path)?;
        fingerprinter.add(&planned.entry, Some(stamp));
        Ok(fingerprinter.finish())
    }

    fn await_excess_jobs(&mut self) -> Result<()> {
        while let Some(written) = self.jobs.take_excess()? {
            self.written.extend(written);
        }
        Ok(())
    }

    fn await_jobs(&mut self) -> Result<()> {
        while let Some(written) = self.jobs.take()? {
            self.written.extend(written);
        }
        Ok(())
    }

    fn path_of(&self, relative: &[u8]) -> PathBuf {
        self.directories.top().join(path::from_bytes(relative))
    }
}

fn is_hard_link(entry: &Entry) -> bool {
    entry.kind() == EntryKind::File && !entry.target.is_empty()
}

fn write_run(root: Root, run: &[Planned], piece: Option<&[u8]>) -> Result<Fingerprint> {
    let content = piece.map(chunk::decompress).transpose()?.unwrap_or_default();
    let mut fingerprinter = Fingerprinter::new(root);
    for planned in run {
        let size = planned.entry.size.try_into().unwrap_or(usize::MAX);
        let own_content = content.get(planned.offset..).and_then(|rest| rest.get(..size));
        let own_content = own_content.ok_or_else(|| malformed("a listing names more content than its part has"))?;
        let stamp = match planned.write(own_content) {
            Ok(stamp) => stamp,
            Err(error) => Err(error).at(&planned.path())?,
        };
        fingerprinter.add(&planned.entry, stamp);
    }
    Ok(fingerprinter.finish())
}

impl Planned {
    fn name(&self) -> &std::ffi::OsStr {
        listing::split(&self.entry.path).1
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join(self.name())
    }

    fn write(&self, content: &[u8]) -> io::Result<Option<Stamp>> {
        match self.entry.kind() {
            EntryKind::File => {
                if let Some(stamp) = self.link_to_target() {
                    return Ok(Some(stamp));
                }
                let file = self.create()?;
                if !write_leaving_holes(&file, content, 0)? {
                    file.set_len(self.entry.size)?;
                }
                self.complete(&file).map(Some)
            }
            EntryKind::Symlink => {
                self.replacing(|| self.dir.make_link(self.name(), path::from_bytes(&self.entry.target)))?;
                self.dir.set_modified(self.name(), self.entry.modified_nanos)?;
                Ok(Some(self.dir.stat(self.name())?.stamp))
            }
            EntryKind::Directory | EntryKind::Unspecified => Ok(None),
        }
    }

    /// `None` unless it is a hard link and its file is there. That file may have changed while it was being saved.
    fn link_to_target(&self) -> Option<Stamp> {
        let target_dir = self.target_dir.as_ref()?;
        let (_, target_name) = listing::split(&self.entry.target);
        let target = target_dir.stat(target_name).ok()?;
        // Some file systems keep only whole seconds.
        let is_same_time = target.stamp.modified_nanos.abs_diff(self.entry.modified_nanos) < 1_000_000_000;
        if target.kind != Kind::File || target.size() != self.entry.size || !is_same_time {
            return None;
        }
        self.replacing(|| target_dir.hard_link(target_name, &self.dir, self.name())).ok()?;
        Some(self.dir.stat(self.name()).ok()?.stamp)
    }

    fn create(&self) -> io::Result<File> {
        self.replacing(|| self.dir.create_file(self.name(), self.entry.mode))
    }

    /// What has the name is removed rather than written to, since it may have other names.
    fn replacing<T>(&self, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                remove_all(&self.dir, self.name())?;
                make()
            }
            made => made,
        }
    }

    fn complete(&self, file: &File) -> io::Result<Stamp> {
        confine::set_modified(file, self.entry.modified_nanos)?;
        let meta = Meta::of(file)?;
        if meta.mode == self.entry.mode {
            return Ok(meta.stamp);
        }
        // The umask took some of it away.
        file.set_permissions(Permissions::from_mode(self.entry.mode))?;
        Ok(Meta::of(file)?.stamp)
    }
}

/// Skips long runs of zeros, so that a sparse file fits the disk that it came from. Returns whether it wrote the end.
fn write_leaving_holes(file: &File, content: &[u8], offset: u64) -> io::Result<bool> {
    let mut wrote_end = true;
    for (block, offset) in content.chunks(limits::CHUNK_BYTES).zip((offset..).step_by(limits::CHUNK_BYTES)) {
        wrote_end = !confine::is_all_zeros(block);
        if wrote_end {
            file.write_all_at(block, offset)?;
        }
    }
    Ok(wrote_end)
}
