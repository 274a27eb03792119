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
    read_limit::{LimitedReader, ReadLimit},
    secrets::is_secret,
};
use crate::{
    Error, Operation, Result,
    confine::{Dir, FileMode, FinalLink, IfExists, Kind, ResolvedPath, Scope, StagedFile, TempEntry},
    error::At,
    limits,
    path::{self, show},
    stream::{check_transfer_limit, for_each_chunk},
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

pub(super) fn unpack(scope: &Scope, archive: impl Read, display_path: &Path, purpose: Purpose) -> Result<Transfer> {
    let top = scope.resolve(display_path, FinalLink::Follow, Operation::Write)?.make_directory(0o777)?;
    let read_limit = ReadLimit::default();
    let mut unpacker = Unpacker {
        scope,
        purpose,
        directory_modes: Vec::new(),
        display_path,
        last_parent: CachedParent { relative: PathBuf::new(), dir: top.clone() },
        top,
        read_limit: &read_limit,
        head: Vec::with_capacity(limits::CHUNK_BYTES),
        files: HashMap::new(),
        hasher: RandomState::new(),
        transfer: Transfer::default(),
    };
    let convert_error = |error| read_limit.convert_error(display_path, error);
    let mut archive = Archive::new(LimitedReader { inner: archive, read_limit: &read_limit });
    read_limit.allow(limits::TAR_HEADER_BYTES);
    for (index, entry) in archive.entries().map_err(convert_error)?.enumerate() {
        if index == limits::TREE_ENTRIES {
            return Err(Error::too_large(display_path, limits::TREE_ENTRIES, "entries in an archive"));
        }
        unpacker.add(&mut entry.map_err(convert_error)?)?;
        read_limit.allow(limits::TAR_HEADER_BYTES);
    }
    if read_limit.reached_eof.get() {
        return Err(convert_error(io::ErrorKind::UnexpectedEof.into()));
    }
    // The stream can still break after the last entry, so it is read to its end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(convert_error)?;
    while let Some((relative, mode)) = unpacker.directory_modes.pop() {
        let resolved = unpacker.resolve(&relative, FinalLink::NoFollow, Operation::Write)?;
        resolved.dir.set_mode(&resolved.name, mode).at(&resolved.display_path)?;
    }
    Ok(unpacker.transfer)
}

struct Unpacker<'a> {
    scope: &'a Scope<'a>,
    purpose: Purpose,
    /// Set last, since a directory may be closed to its owner.
    directory_modes: Vec<(PathBuf, u32)>,
    display_path: &'a Path,
    top: Arc<Dir>,
    /// Archives keep a directory's files together, so most entries need no walk from the top.
    last_parent: CachedParent,
    read_limit: &'a ReadLimit,
    /// The first chunk of the current file.
    head: Vec<u8>,
    /// The regular files so far, by a hash of their path, and whether each was a secret. Hard links may name only
    /// these.
    files: HashMap<u64, bool>,
    hasher: RandomState,
    transfer: Transfer,
}

struct CachedParent {
    /// From the top, as the archive names it.
    relative: PathBuf,
    dir: Arc<Dir>,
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
        let relative = entry_path(&name, self.purpose)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let seconds = Duration::from_secs(entry.header().mtime().unwrap_or_default());
        let header = FileHeader {
            size: entry.size(),
            mode: entry.header().mode().map_or(0o644, |mode| mode & 0o777),
            modified: SystemTime::UNIX_EPOCH.checked_add(seconds).unwrap_or(SystemTime::UNIX_EPOCH),
        };
        let outcome = match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.read_limit.allow(u64::MAX);
                let outcome = self.add_file(&relative, header, &mut *entry)?;
                io::copy(entry, &mut io::sink())
                    .map_err(|error| self.read_limit.convert_error(self.display_path, error))?;
                outcome
            }
            EntryType::Directory => self.add_directory(&relative, header.mode)?,
            EntryType::Symlink => self.add_symlink(&relative, path::from_bytes(&target))?,
            EntryType::Link => self.add_hard_link(&relative, header, &entry_path(&target, self.purpose)?)?,
            _ => Outcome::Skipped,
        };
        outcome.count(&relative, &mut self.transfer);
        Ok(())
    }

    fn resolve(&mut self, relative: &Path, final_link: FinalLink, access: Operation) -> Result<ResolvedPath> {
        let display_path = self.display_path.join(relative);
        let parent = relative.parent().unwrap_or(relative);
        let cached = self.last_parent.relative == parent;
        let resolved = if cached {
            let name = relative.file_name().unwrap_or_default();
            self.scope.resolve_in(&self.last_parent.dir, name.as_ref(), &display_path, final_link, access)?
        } else {
            self.scope.resolve_in(&self.top, relative, &display_path, final_link, access)?
        };
        if !resolved.real_path.starts_with(self.top.path()) {
            return Err(Error::Escapes { path: show(relative) });
        }
        if !cached && final_link == FinalLink::NoFollow && resolved.missing_parents().next().is_none() {
            self.last_parent = CachedParent { relative: parent.to_owned(), dir: resolved.dir.clone() };
        }
        Ok(resolved)
    }

    /// Where a file or link goes. It replaces a link of its name rather than being written through it.
    fn resolve_leaf(&mut self, relative: &Path) -> Result<ResolvedPath> {
        let mut resolved = self.resolve(relative, FinalLink::NoFollow, Operation::Write)?;
        if resolved.kind() == Some(Kind::Directory) {
            return Err(Error::NotAFile { path: show(&resolved.display_path) });
        }
        resolved.make_parents()?;
        Ok(resolved)
    }

    fn add_directory(&mut self, relative: &Path, mode: u32) -> Result<Outcome> {
        let mut resolved = self.resolve(relative, FinalLink::Follow, Operation::Write)?;
        if resolved.meta.is_none() {
            self.scope.reserve(DIRECTORY_BYTES).at(&resolved.display_path)?;
        }
        // The owner keeps every permission, or the directory's own entries could not be made.
        let dir = resolved.make_directory(mode | 0o700)?;
        self.last_parent = CachedParent { relative: relative.to_owned(), dir };
        if self.purpose == Purpose::Restore {
            self.directory_modes.push((relative.to_owned(), mode));
        }
        Ok(Outcome::Directory)
    }

    fn add_file(&mut self, relative: &Path, header: FileHeader, mut content: impl Read) -> Result<Outcome> {
        check_transfer_limit(self.transfer.bytes.saturating_add(header.size), self.display_path)?;
        let read_limit = self.read_limit;
        let convert_error = |path: &Path, error| read_limit.convert_error(path, error);
        self.head.clear();
        let mut first_chunk = content.by_ref().take(limits::CHUNK_BYTES as u64);
        first_chunk.read_to_end(&mut self.head).map_err(|error| convert_error(self.display_path, error))?;
        let secret = self.purpose == (Purpose::Upload { skip_secrets: true }) && is_secret(relative, &self.head);
        self.files.insert(self.hasher.hash_one(relative), secret);
        if secret {
            return Ok(Outcome::Secret);
        }

        let resolved = self.resolve_leaf(relative)?;
        let display_path = &resolved.display_path;
        if resolved.meta.is_none() && self.head.len() as u64 == header.size {
            self.create_small_file(&resolved, header).at(display_path)?;
        } else {
            let is_exact = self.purpose == Purpose::Restore;
            let mode = if is_exact { FileMode::Exactly(header.mode) } else { FileMode::LessUmask(header.mode) };
            let mut staged = StagedFile::new(self.scope, &resolved.dir, mode).at(display_path)?;
            let write = |chunk: &[u8]| {
                let outcome = if is_exact { staged.write_sparse(chunk) } else { staged.write(chunk) };
                outcome.at(display_path)
            };
            let size = for_each_chunk(self.head.as_slice().chain(content), display_path, convert_error, write)?;
            if size != header.size {
                return Err(convert_error(display_path, io::ErrorKind::UnexpectedEof.into()));
            }
            staged.file().set_modified(header.modified).at(display_path)?;
            staged.persist(&resolved.dir, &resolved.name, IfExists::Replace).at(display_path)?;
        }
        Ok(Outcome::Transferred { bytes: header.size })
    }

    /// With no old file to keep and all the content at hand, staging would only double the work.
    fn create_small_file(&self, resolved: &ResolvedPath, header: FileHeader) -> io::Result<()> {
        self.scope.reserve(self.head.len())?;
        let mut file = resolved.dir.create_file(&resolved.name, header.mode)?;
        if self.purpose == Purpose::Restore {
            file.set_permissions(Permissions::from_mode(header.mode))?;
        }
        let outcome = file.write_all(&self.head).and_then(|()| file.set_modified(header.modified));
        if outcome.is_err() {
            let _ = resolved.dir.remove(&resolved.name, Kind::File);
        }
        outcome
    }

    fn add_symlink(&mut self, relative: &Path, target: &Path) -> Result<Outcome> {
        path::validate(target)?;
        let resolved = self.resolve_leaf(relative)?;
        let depth = resolved.dir.path().iter().count().saturating_sub(self.top.path().iter().count());
        if self.purpose == Purpose::Download && !stays_inside(target, depth) {
            return Ok(Outcome::Skipped);
        }
        self.scope.reserve(target.as_os_str().len()).at(&resolved.display_path)?;
        let link = TempEntry::link(&resolved.dir, target).at(&resolved.display_path)?;
        link.persist(&resolved.dir, &resolved.name, IfExists::Replace).at(&resolved.display_path)?;
        // The cached parent may have been reached through the link that this one replaced.
        self.last_parent = CachedParent { relative: PathBuf::new(), dir: self.top.clone() };
        Ok(Outcome::Transferred { bytes: 0 })
    }

    /// A hard link becomes a copy, so that two paths with different rules never share one file. Only a restore keeps it
    /// as a link.
    fn add_hard_link(&mut self, relative: &Path, header: FileHeader, original: &Path) -> Result<Outcome> {
        let Some(&is_secret) = self.files.get(&self.hasher.hash_one(original)) else { return Ok(Outcome::Skipped) };
        if is_secret {
            return Ok(Outcome::Secret);
        }
        let from = self.resolve(original, FinalLink::NoFollow, Operation::Read)?;
        if self.purpose == Purpose::Restore {
            let to = self.resolve_leaf(relative)?;
            from.dir.hard_link(&from.name, &to.dir, &to.name).at(&to.display_path)?;
            return Ok(Outcome::Transferred { bytes: 0 });
        }
        let (file, meta) = from.open_file()?;
        self.add_file(relative, FileHeader { size: meta.size(), ..header }, file.take(meta.size()))
    }
}

/// An entry's path, which must be relative and have no `..`.
fn entry_path(name: &[u8], purpose: Purpose) -> Result<PathBuf> {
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
