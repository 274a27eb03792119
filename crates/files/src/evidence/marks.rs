//! Snapshots saved under names, one file each.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    sync::Arc,
};

use super::snapshot::Snapshot;
use crate::{
    Error, Result,
    confine::{Dir, FileMode, IfExists, Kind, Scope, StagedFile},
    error::At,
    limits,
    stream::Sha256,
};

/// More than the largest snapshot that the limits allow.
const FILE_BYTES: u64 = 256 << 20;

pub(super) struct Marks {
    pub dir: Arc<Dir>,
}

impl Marks {
    pub fn save(&self, scope: &Scope, name: &str, snapshot: &Snapshot) -> Result<()> {
        let file_name = file_name(name)?;
        let path = self.dir.path();
        let is_new = self.dir.stat(&file_name).is_err();
        if is_new && self.dir.entries().at(path)?.len() >= limits::MARKS {
            return Err(Error::Invalid(format!("there are {} marks already; forget or replace one", limits::MARKS)));
        }
        let mut staged = StagedFile::new(scope, &self.dir, FileMode::Exactly(0o600)).at(path)?;
        staged.write(&snapshot.encode()).at(path)?;
        staged.persist(&self.dir, &file_name, IfExists::Replace).at(path)
    }

    pub fn load(&self, name: &str) -> Result<Snapshot> {
        self.read(&file_name(name)?).map_err(|error| self.convert_error(name, error))
    }

    pub fn forget(&self, name: &str) -> Result<()> {
        self.dir.remove(&file_name(name)?, Kind::File).map_err(|error| self.convert_error(name, error))
    }

    /// Every mark's snapshot, loaded one at a time. A damaged one is left out.
    pub fn all(&self) -> io::Result<impl Iterator<Item = Snapshot>> {
        Ok(self.dir.entries()?.into_iter().filter_map(|(file_name, _)| self.read(&file_name).ok()))
    }

    fn read(&self, file_name: &OsStr) -> io::Result<Snapshot> {
        let mut bytes = Vec::new();
        let (file, _) = self.dir.open_file(file_name)?;
        file.take(FILE_BYTES).read_to_end(&mut bytes)?;
        Snapshot::decode(&bytes).ok_or_else(|| io::Error::other("the mark is damaged; set it again"))
    }

    fn convert_error(&self, name: &str, error: io::Error) -> Error {
        match Error::from_io(self.dir.path(), error) {
            Error::NotFound { .. } => Error::NoSuchMark { name: name.to_owned() },
            other => other,
        }
    }
}

fn file_name(name: &str) -> Result<OsString> {
    if name.len() > limits::MARK_NAME_BYTES {
        return Err(Error::Invalid(format!("a mark's name has at most {} bytes", limits::MARK_NAME_BYTES)));
    }
    Ok(Sha256::of(name.as_bytes()).hex().into())
}
