//! Unpacking an untrusted tar. The `tar` crate only parses it: every file is made here, on directory descriptors.

use std::{
    collections::HashMap,
    fs::Permissions,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tar::{Archive, EntryType};
use thimble_proto::v1::Transfer;

use super::{
    Outcome,
    meter::{Meter, Metered},
    secrets::is_secret,
};
use crate::{
    Error, Operation, Result,
    confine::{Dir, Existing, FileMode, Kind, Last, Place, Scope, Staged, Temporary},
    error::At,
    limits,
    path::{self, show},
    stream::{for_each_chunk, within_transfer_limit},
};

/// What an empty directory takes on a typical disk. An archive could fill one with nothing else.
const DIRECTORY_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// In a sandbox a link may lead anywhere, as those of a virtualenv do: it is judged whenever it is followed.
    Upload { skip_secrets: bool },
    /// On a client's machine, links that could lead outside are skipped.
    Download,
    /// Modes and hard links stay as they were and zeros become holes, so the files fit the disk that they came from.
    Restore,
}

pub(super) fn unpack(scope: &Scope, archive: impl Read, shown: &Path, purpose: Purpose) -> Result<Transfer> {
    let top = scope.resolve(shown, Last::Follow, Operation::Write)?.make_directory(0o777)?;
    let meter = Meter::default();
    let mut unpacker = Unpacker {
        scope,
        purpose,
        directory_modes: Vec::new(),
        shown,
        last_parent: (PathBuf::new(), top.clone()),
        top,
        meter: &meter,
        head: Vec::with_capacity(limits::CHUNK_BYTES),
        files: HashMap::new(),
        hasher: RandomState::new(),
        transfer: Transfer::default(),
    };
    let blame = |error| meter.blame(shown, error);
    let mut archive = Archive::new(Metered { inner: archive, meter: &meter });
    meter.allow(limits::TAR_HEADER_BYTES);
    for (index, entry) in archive.entries().map_err(blame)?.enumerate() {
        if index == limits::TREE_ENTRIES {
            return Err(Error::too_large(shown, limits::TREE_ENTRIES, "entries in an archive"));
        }
        unpacker.add(&mut entry.map_err(blame)?)?;
        meter.allow(limits::TAR_HEADER_BYTES);
    }
    if meter.ended.get() {
        return Err(blame(io::ErrorKind::UnexpectedEof.into()));
    }
    // Only its end shows whether the stream was whole.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(blame)?;
    while let Some((relative, mode)) = unpacker.directory_modes.pop() {
        let place = unpacker.resolve(&relative, Last::Keep, Operation::Write)?;
        place.dir.set_mode(&place.name, mode).at(&place.shown)?;
    }
    Ok(unpacker.transfer)
}

struct Unpacker<'a> {
    scope: &'a Scope<'a>,
    purpose: Purpose,
    /// Set last, since a directory may be closed to its owner.
    directory_modes: Vec<(PathBuf, u32)>,
    shown: &'a Path,
    top: Arc<Dir>,
    /// Archives keep a directory's files together, so most entries need no walk from the top.
    last_parent: (PathBuf, Arc<Dir>),
    meter: &'a Meter,
    head: Vec<u8>,
    /// The regular files so far, by a hash of their path, and whether each was a secret. Hard links may name only these.
    files: HashMap<u64, bool>,
    hasher: RandomState,
    transfer: Transfer,
}

/// A regular file's header.
#[derive(Clone, Copy)]
struct FileHeader {
    size: u64,
    mode: u32,
    modified: SystemTime,
}

impl Unpacker<'_> {
    fn add(&mut self, entry: &mut tar::Entry<impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let name = entry.path_bytes();
        // The oldest archives mark a directory only by a slash.
        let kind = if kind.is_file() && name.ends_with(b"/") { EntryType::Directory } else { kind };
        let relative = inside(&name, self.purpose)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let seconds = Duration::from_secs(entry.header().mtime().unwrap_or_default());
        let header = FileHeader {
            size: entry.size(),
            mode: entry.header().mode().map_or(0o644, |mode| mode & 0o777),
            modified: SystemTime::UNIX_EPOCH.checked_add(seconds).unwrap_or(SystemTime::UNIX_EPOCH),
        };
        let outcome = match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.meter.allow(u64::MAX);
                let outcome = self.add_file(&relative, header, &mut *entry)?;
                io::copy(entry, &mut io::sink()).map_err(|error| self.meter.blame(self.shown, error))?;
                outcome
            }
            EntryType::Directory => self.add_directory(&relative, header.mode)?,
            EntryType::Symlink => self.add_link(&relative, path::from_bytes(&target))?,
            EntryType::Link => self.add_copy(&relative, header, &inside(&target, self.purpose)?)?,
            _ => Outcome::Skipped,
        };
        outcome.count(&relative, &mut self.transfer);
        Ok(())
    }

    fn resolve(&mut self, relative: &Path, last: Last, access: Operation) -> Result<Place> {
        let shown = self.shown.join(relative);
        let (parent, name) = (relative.parent().unwrap_or(relative), relative.file_name().unwrap_or_default());
        let cached = self.last_parent.0 == parent;
        let (from, rest) = if cached { (&self.last_parent.1, name.as_ref()) } else { (&self.top, relative) };
        let place = self.scope.resolve_in(from, rest, &shown, last, access)?;
        if !place.real.starts_with(self.top.path()) {
            return Err(Error::Escapes { path: show(relative) });
        }
        if !cached && last == Last::Keep && place.missing_parents().next().is_none() {
            self.last_parent = (parent.to_owned(), place.dir.clone());
        }
        Ok(place)
    }

    /// Where a file or link goes. It replaces a link of its name rather than being written through it.
    fn resolve_leaf(&mut self, relative: &Path) -> Result<Place> {
        let mut place = self.resolve(relative, Last::Keep, Operation::Write)?;
        if place.kind() == Some(Kind::Directory) {
            return Err(Error::NotAFile { path: show(&place.shown) });
        }
        place.make_parents()?;
        Ok(place)
    }

    fn add_directory(&mut self, relative: &Path, mode: u32) -> Result<Outcome> {
        let mut place = self.resolve(relative, Last::Follow, Operation::Write)?;
        if place.meta.is_none() {
            self.scope.reserve(DIRECTORY_BYTES).at(&place.shown)?;
        }
        // The owner keeps every permission, or the directory's own entries could not be made.
        let dir = place.make_directory(mode | 0o700)?;
        self.last_parent = (relative.to_owned(), dir);
        if self.purpose == Purpose::Restore {
            self.directory_modes.push((relative.to_owned(), mode));
        }
        Ok(Outcome::Directory)
    }

    fn add_file(&mut self, relative: &Path, header: FileHeader, mut content: impl Read) -> Result<Outcome> {
        within_transfer_limit(self.transfer.bytes.saturating_add(header.size), self.shown)?;
        let meter = self.meter;
        let blame = |path: &Path, error| meter.blame(path, error);
        self.head.clear();
        let mut first_chunk = content.by_ref().take(limits::CHUNK_BYTES as u64);
        first_chunk.read_to_end(&mut self.head).map_err(|error| blame(self.shown, error))?;
        let secret = self.purpose == (Purpose::Upload { skip_secrets: true }) && is_secret(relative, &self.head);
        self.files.insert(self.hasher.hash_one(relative), secret);
        if secret {
            return Ok(Outcome::Secret);
        }

        let place = self.resolve_leaf(relative)?;
        let shown = &place.shown;
        if place.meta.is_none() && self.head.len() as u64 == header.size {
            self.create_small_file(&place, header).at(shown)?;
        } else {
            let is_exact = self.purpose == Purpose::Restore;
            let mode = if is_exact { FileMode::Exactly(header.mode) } else { FileMode::LessUmask(header.mode) };
            let mut staged = Staged::new(self.scope, &place.dir, mode).at(shown)?;
            let write =
                |chunk: &[u8]| if is_exact { staged.write_sparse(chunk) } else { staged.write(chunk) }.at(shown);
            if for_each_chunk(self.head.as_slice().chain(content), shown, blame, write)? != header.size {
                return Err(blame(shown, io::ErrorKind::UnexpectedEof.into()));
            }
            staged.file().set_modified(header.modified).at(shown)?;
            staged.put(&place.dir, &place.name, Existing::Replace).at(shown)?;
        }
        Ok(Outcome::Carried { bytes: header.size })
    }

    /// With no old file to keep and all the content at hand, staging would only double the work.
    fn create_small_file(&self, place: &Place, header: FileHeader) -> io::Result<()> {
        self.scope.reserve(self.head.len())?;
        let mut file = place.dir.create_file(&place.name, header.mode)?;
        if self.purpose == Purpose::Restore {
            file.set_permissions(Permissions::from_mode(header.mode))?;
        }
        file.write_all(&self.head).and_then(|()| file.set_modified(header.modified)).inspect_err(|_| {
            let _ = place.dir.remove(&place.name, Kind::File);
        })
    }

    fn add_link(&mut self, relative: &Path, target: &Path) -> Result<Outcome> {
        path::validate(target)?;
        let place = self.resolve_leaf(relative)?;
        let depth = place.dir.path().iter().count().saturating_sub(self.top.path().iter().count());
        if self.purpose == Purpose::Download && !stays_inside(target, depth) {
            return Ok(Outcome::Skipped);
        }
        self.scope.reserve(target.as_os_str().len()).at(&place.shown)?;
        let link = Temporary::link(&place.dir, target).at(&place.shown)?;
        link.put(&place.dir, &place.name, Existing::Replace).at(&place.shown)?;
        // The cached parent may have been reached through the link that this one replaced.
        self.last_parent = (PathBuf::new(), self.top.clone());
        Ok(Outcome::Carried { bytes: 0 })
    }

    /// But in a restore, a hard link becomes a copy, so that no two paths with different rules ever share one file.
    fn add_copy(&mut self, relative: &Path, header: FileHeader, original: &Path) -> Result<Outcome> {
        match self.files.get(&self.hasher.hash_one(original)) {
            None => Ok(Outcome::Skipped),
            Some(true) => Ok(Outcome::Secret),
            Some(false) if self.purpose == Purpose::Restore => {
                let (from, to) = (self.resolve(original, Last::Keep, Operation::Read)?, self.resolve_leaf(relative)?);
                from.dir.hard_link(&from.name, &to.dir, &to.name).at(&to.shown)?;
                Ok(Outcome::Carried { bytes: 0 })
            }
            Some(false) => {
                let (file, meta) = self.resolve(original, Last::Keep, Operation::Read)?.open_file()?;
                self.add_file(relative, FileHeader { size: meta.size(), ..header }, file.take(meta.size()))
            }
        }
    }
}

/// An entry's path, which must be relative and have no `..`.
fn inside(name: &[u8], purpose: Purpose) -> Result<PathBuf> {
    let name = path::from_bytes(name);
    // Commands can make paths of any length, and what was saved must come back.
    if purpose != Purpose::Restore {
        path::validate(name)?;
    }
    let components = name.components().filter(|component| *component != Component::CurDir);
    if !components.clone().all(|component| matches!(component, Component::Normal(_))) {
        return Err(Error::Escapes { path: show(name) });
    }
    Ok(components.collect())
}

/// Whether a link `depth` directories below the top stays below it, whatever other such links it passes through. That
/// rules out a `..` after a name, since the name may be a link to a shallower directory.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let components = target.components().filter(|component| *component != Component::CurDir);
    let ups = components.clone().take_while(|component| *component == Component::ParentDir).count();
    ups <= depth && components.skip(ups).all(|component| matches!(component, Component::Normal(_)))
}
