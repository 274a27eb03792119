//! `MakeDirectory`, `Chmod`, `Delete` and `Move`: the calls that rearrange files without changing their content.

use std::{
    ffi::OsStr,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use thimble_proto::v1::{
    ChmodRequest, ChmodResponse, DeleteRequest, DeleteResponse, MakeDirectoryRequest, MakeDirectoryResponse,
    MoveRequest, MoveResponse,
};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{Dir, Entry, FileMode, FinalLink, IfExists, Kind, ResolvedPath, Scope, StagedFile, TempEntry, Walk},
    error::At,
    path::show,
    stream::for_each_chunk,
    write::valid_mode,
};

impl Files {
    pub fn make_directory(&self, guard: &dyn Guard, request: &MakeDirectoryRequest) -> Result<MakeDirectoryResponse> {
        let mode = request.mode.map(valid_mode).transpose()?;
        let path = self.absolute(&request.path)?;
        let mut resolved = self.scope(guard)?.resolve(&path, FinalLink::Follow, Operation::Write)?;
        if resolved.kind().is_some_and(|kind| kind != Kind::Directory) {
            return Err(Error::AlreadyExists { path: show(&path) });
        }
        resolved.make_directory(mode.unwrap_or(0o777))?;
        let created = resolved.meta.is_none();
        // `mkdir` applies the umask, so a mode that was asked for is set again.
        if created && let Some(mode) = mode {
            resolved.dir.set_mode(&resolved.name, mode).at(&path)?;
        }
        Ok(MakeDirectoryResponse { created })
    }

    pub fn chmod(&self, guard: &dyn Guard, request: &ChmodRequest) -> Result<ChmodResponse> {
        let mode = request.mode.ok_or_else(|| Error::Invalid("give a mode, such as 493 for octal 755".into()))?;
        let scope = self.scope(guard)?;
        let path = self.absolute_non_empty(&request.path)?;
        let resolved = scope.resolve(&path, FinalLink::Follow, Operation::Write)?;
        resolved.require_exists()?;
        // An edit that is under way would put the old mode back.
        let _write_lock = self.write_lock.lock();
        resolved.dir.set_mode(&resolved.name, valid_mode(mode)?).at(&resolved.display_path)?;
        Ok(ChmodResponse {})
    }

    pub fn delete(&self, guard: &dyn Guard, request: &DeleteRequest) -> Result<DeleteResponse> {
        let scope = self.scope(guard)?;
        let resolved = self.resolve_removable(&scope, &request.path)?;
        let kind = resolved.require_exists()?.kind;
        if kind == Kind::Directory && request.recursive {
            check_inside(&scope, &resolved, Operation::Delete, |_| true)?;
            let deleted = remove_tree(&scope, &resolved.dir, &resolved.name, kind, &resolved.display_path)?;
            return Ok(DeleteResponse { deleted });
        }
        let _write_lock = self.write_lock.lock();
        resolved.dir.remove(&resolved.name, kind).at(&resolved.display_path)?;
        Ok(DeleteResponse { deleted: 1 })
    }

    /// The `Move` call.
    pub fn move_path(&self, guard: &dyn Guard, request: &MoveRequest) -> Result<MoveResponse> {
        let scope = self.scope(guard)?;
        let _write_lock = self.write_lock.lock();
        let from = self.resolve_removable(&scope, &request.source)?;
        // Otherwise a file that may not be read could be moved to where it may.
        scope.check(Operation::Read, &from.real_path, &from.display_path)?;
        let destination = self.absolute_non_empty(&request.destination)?;
        let mut to = scope.resolve(&destination, FinalLink::NoFollow, Operation::Write)?;
        let kind = from.require_exists()?.kind;
        if to.meta.is_some() && !request.overwrite {
            return Err(Error::AlreadyExists { path: show(&to.display_path) });
        }
        if to.real_path.starts_with(&from.real_path) {
            let source = show(&from.display_path);
            return Err(Error::Invalid(format!("{source:?} cannot be moved into itself; choose another destination")));
        }
        if kind == Kind::Directory {
            check_inside(&scope, &from, Operation::Read, |entry| {
                scope.allows(Operation::Delete, &entry.real_path())
                    && scope.allows(Operation::Write, &to.real_path.join(&entry.relative))
            })?;
        }
        to.make_parents()?;
        let if_exists = if request.overwrite { IfExists::Replace } else { IfExists::Fail };
        match from.dir.rename(&from.name, &to.dir, &to.name, if_exists) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => move_by_copy(&scope, &from, &to, if_exists)?,
            outcome => outcome.at(&to.display_path)?,
        }
        Ok(MoveResponse {})
    }

    /// Like [`Self::absolute`], for the calls in which an empty path must not mean the workspace.
    fn absolute_non_empty(&self, text: &str) -> Result<PathBuf> {
        if text.is_empty() { Err(Error::Invalid("the path is empty; name a file".into())) } else { self.absolute(text) }
    }

    /// Resolves a path to delete or move away. The workspace and its parents are refused.
    fn resolve_removable(&self, scope: &Scope, text: &str) -> Result<ResolvedPath> {
        let resolved = scope.resolve(&self.absolute_non_empty(text)?, FinalLink::NoFollow, Operation::Delete)?;
        if self.workspace.starts_with(&resolved.real_path) {
            let path = show(&resolved.display_path);
            return Err(Error::Invalid(format!("{path:?} is or holds the workspace, which stays; name its entries")));
        }
        Ok(resolved)
    }
}

/// Fails unless the guard allows `access` to everything in a directory, and `also` agrees.
fn check_inside(
    scope: &Scope,
    resolved: &ResolvedPath,
    access: Operation,
    also: impl Fn(&Entry) -> bool,
) -> Result<()> {
    let mut walk = Walk::new(scope, resolved.open_directory()?, access);
    if !walk.all(|entry| also(&entry)) || walk.saw_denied {
        return Err(Error::DeniedInside { path: show(&resolved.display_path) });
    }
    match walk.unreadable.first() {
        None => Ok(()),
        Some(directory) => Err(Error::PermissionDenied {
            path: show(resolved.display_path.join(directory)),
            source: io::Error::other("the directory cannot be listed, or is too deep or too large"),
        }),
    }
}

/// Deletes `name` and all that it holds, and returns how many entries that was. The caller has asked the guard about
/// `name` itself. [`Dir::enter`] bounds the recursion.
pub(crate) fn remove_tree(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, kind: Kind, display_path: &Path) -> Result<u64> {
    let mut removed = 1;
    if kind == Kind::Directory {
        let inner = dir.enter(name).at(display_path)?;
        for (name, kind) in inner.entries().at(display_path)? {
            if !scope.allows(Operation::Delete, &inner.path().join(&name)) {
                return Err(Error::Changed { path: show(display_path) });
            }
            removed += match remove_tree(scope, &inner, &name, kind, &display_path.join(&name)) {
                Err(Error::NotFound { .. }) => 0,
                outcome => outcome?,
            };
        }
    }
    dir.remove(name, kind).at(display_path)?;
    Ok(removed)
}

/// Moves between file systems. The copy appears in one step, and only then is the source deleted.
fn move_by_copy(scope: &Scope, from: &ResolvedPath, to: &ResolvedPath, if_exists: IfExists) -> Result<()> {
    let kind = from.require_exists()?.kind;
    let copy = TempEntry::random_name();
    let source = CopyLocation { dir: &from.dir, name: &from.name, path: &from.display_path };
    let destination = CopyLocation { dir: &to.dir, name: &copy, path: &to.real_path };
    let copied = copy_tree(scope, &source, &destination)
        .and_then(|()| to.dir.rename(&copy, &to.dir, &to.name, if_exists).at(&to.display_path));
    if copied.is_err() {
        remove_temporary(&to.dir, &copy, kind);
    }
    copied?;
    remove_tree(scope, &from.dir, &from.name, kind, &from.display_path).map(drop)
}

/// Removes a tree that this call put under a temporary name. The guard is not asked: its rules do not cover that name.
pub(crate) fn remove_temporary(dir: &Arc<Dir>, name: &OsStr, kind: Kind) {
    if let Ok(scope) = Scope::unrestricted() {
        let _ = remove_tree(&scope, dir, name, kind, dir.path());
    }
}

/// The source or the destination of a copy.
struct CopyLocation<'a> {
    dir: &'a Arc<Dir>,
    name: &'a OsStr,
    /// For the source, as the caller knows it; for the copy, where it will really be.
    path: &'a Path,
}

fn copy_tree(scope: &Scope, from: &CopyLocation, to: &CopyLocation) -> Result<()> {
    let display_path = from.path;
    scope.check(Operation::Read, &from.dir.path().join(from.name), display_path)?;
    scope.check(Operation::Write, to.path, display_path)?;
    let meta = from.dir.stat(from.name).at(display_path)?;
    match meta.kind {
        Kind::File => {
            let (file, meta) = from.dir.open_file(from.name).at(display_path)?;
            let mut staged = StagedFile::new(scope, to.dir, FileMode::Exactly(meta.mode)).at(display_path)?;
            for_each_chunk(&file, display_path, Error::from_io, |chunk| staged.write(chunk).at(display_path))?;
            let modified = file.metadata().and_then(|metadata| metadata.modified()).at(display_path)?;
            staged.file().set_modified(modified).at(display_path)?;
            staged.persist(to.dir, to.name, IfExists::Fail).at(display_path)
        }
        Kind::Link => {
            let target = from.dir.read_link(from.name).at(display_path)?;
            to.dir.make_link(to.name, &target).at(display_path)
        }
        Kind::Directory => {
            to.dir.make_directory(to.name, 0o700).at(display_path)?;
            let source = from.dir.enter(from.name).at(display_path)?;
            let copy = to.dir.enter(to.name).at(display_path)?;
            for (name, _) in &source.entries().at(display_path)? {
                let child_from = CopyLocation { dir: &source, name, path: &display_path.join(name) };
                let child_to = CopyLocation { dir: &copy, name, path: &to.path.join(name) };
                copy_tree(scope, &child_from, &child_to)?;
            }
            to.dir.set_mode(to.name, meta.mode).at(display_path)
        }
        Kind::Other => Err(Error::NotAFile { path: show(display_path) }),
    }
}
