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
    confine::{Dir, Entry, Existing, FileMode, Kind, Last, Place, Scope, Staged, Temporary, Walk},
    error::At,
    path::show,
    stream::for_each_chunk,
    write::valid_mode,
};

impl Files {
    pub fn make_directory(&self, guard: &dyn Guard, request: &MakeDirectoryRequest) -> Result<MakeDirectoryResponse> {
        let mode = request.mode.map(valid_mode).transpose()?;
        let path = self.absolute(&request.path)?;
        let mut place = self.scope(guard)?.resolve(&path, Last::Follow, Operation::Write)?;
        if place.kind().is_some_and(|kind| kind != Kind::Directory) {
            return Err(Error::AlreadyExists { path: show(&path) });
        }
        place.make_directory(mode.unwrap_or(0o777))?;
        let created = place.meta.is_none();
        if let Some(mode) = mode.filter(|_| created) {
            place.dir.set_mode(&place.name, mode).at(&path)?;
        }
        Ok(MakeDirectoryResponse { created })
    }

    pub fn chmod(&self, guard: &dyn Guard, request: &ChmodRequest) -> Result<ChmodResponse> {
        let mode = request.mode.ok_or_else(|| Error::Invalid("give a mode, such as 493 for octal 755".into()))?;
        let place = self.scope(guard)?.resolve(&self.named(&request.path)?, Last::Follow, Operation::Write)?;
        place.existing()?;
        // An edit that is under way would put the old mode back.
        let _changing = self.changing.lock();
        place.dir.set_mode(&place.name, valid_mode(mode)?).at(&place.shown)?;
        Ok(ChmodResponse {})
    }

    pub fn delete(&self, guard: &dyn Guard, request: &DeleteRequest) -> Result<DeleteResponse> {
        let scope = self.scope(guard)?;
        let place = self.removable(&scope, &request.path)?;
        let kind = place.existing()?.kind;
        if kind == Kind::Directory && request.recursive {
            check_inside(&scope, &place, Operation::Delete, |_| true)?;
            return Ok(DeleteResponse { deleted: remove_tree(&scope, &place.dir, &place.name, kind, &place.shown)? });
        }
        let _changing = self.changing.lock();
        place.dir.remove(&place.name, kind).at(&place.shown)?;
        Ok(DeleteResponse { deleted: 1 })
    }

    /// The `Move` call.
    pub fn move_path(&self, guard: &dyn Guard, request: &MoveRequest) -> Result<MoveResponse> {
        let scope = self.scope(guard)?;
        let _changing = self.changing.lock();
        let from = self.removable(&scope, &request.source)?;
        // Otherwise a file that may not be read could be moved to where it may.
        scope.check(Operation::Read, &from.real, &from.shown)?;
        let mut to = scope.resolve(&self.named(&request.destination)?, Last::Keep, Operation::Write)?;
        let kind = from.existing()?.kind;
        if to.meta.is_some() && !request.overwrite {
            return Err(Error::AlreadyExists { path: show(&to.shown) });
        }
        if to.real.starts_with(&from.real) {
            let source = show(&from.shown);
            return Err(Error::Invalid(format!("{source:?} cannot be moved into itself; choose another destination")));
        }
        if kind == Kind::Directory {
            check_inside(&scope, &from, Operation::Read, |entry| {
                scope.allows(Operation::Delete, &entry.real())
                    && scope.allows(Operation::Write, &to.real.join(&entry.relative))
            })?;
        }
        to.make_parents()?;
        let existing = if request.overwrite { Existing::Replace } else { Existing::Refuse };
        match from.dir.rename(&from.name, &to.dir, &to.name, existing) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => move_by_copy(&scope, &from, &to, existing)?,
            outcome => outcome.at(&to.shown)?,
        }
        Ok(MoveResponse {})
    }

    /// For the calls in which a forgotten path must not mean the workspace.
    fn named(&self, text: &str) -> Result<PathBuf> {
        if text.is_empty() { Err(Error::Invalid("the path is empty; name a file".into())) } else { self.absolute(text) }
    }

    fn removable(&self, scope: &Scope, text: &str) -> Result<Place> {
        let place = scope.resolve(&self.named(text)?, Last::Keep, Operation::Delete)?;
        if self.workspace.starts_with(&place.real) {
            let path = show(&place.shown);
            return Err(Error::Invalid(format!("{path:?} is or holds the workspace, which stays; name its entries")));
        }
        Ok(place)
    }
}

/// Fails unless the guard allows `access` to everything in a directory, and `also` agrees.
fn check_inside(scope: &Scope, place: &Place, access: Operation, also: impl Fn(&Entry) -> bool) -> Result<()> {
    let mut walk = Walk::new(scope, place.open_directory()?, access);
    if !walk.all(|entry| also(&entry)) || walk.met_denied {
        return Err(Error::DeniedInside { path: show(&place.shown) });
    }
    match walk.unreadable.first() {
        None => Ok(()),
        Some(directory) => Err(Error::PermissionDenied {
            path: show(place.shown.join(directory)),
            source: io::Error::other("the directory cannot be listed, or is too deep or too large"),
        }),
    }
}

/// Deletes `name` and all that it holds, and returns how many entries that was. The caller has asked the guard about
/// `name` itself. [`Dir::enter`] bounds the recursion.
pub(crate) fn remove_tree(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, kind: Kind, shown: &Path) -> Result<u64> {
    let mut removed = 1;
    if kind == Kind::Directory {
        let inner = dir.enter(name).at(shown)?;
        for (name, kind) in inner.entries().at(shown)? {
            if !scope.allows(Operation::Delete, &inner.path().join(&name)) {
                return Err(Error::Changed { path: show(shown) });
            }
            removed += match remove_tree(scope, &inner, &name, kind, &shown.join(&name)) {
                Err(Error::NotFound { .. }) => 0,
                outcome => outcome?,
            };
        }
    }
    dir.remove(name, kind).at(shown)?;
    Ok(removed)
}

/// Moves between file systems. The copy appears in one step, and only then is the source deleted.
fn move_by_copy(scope: &Scope, from: &Place, to: &Place, existing: Existing) -> Result<()> {
    let kind = from.existing()?.kind;
    let copy = Temporary::fresh_name();
    let source = Side { dir: &from.dir, name: &from.name, path: &from.shown };
    let copied = copy_tree(scope, &source, &Side { dir: &to.dir, name: &copy, path: &to.real })
        .and_then(|()| to.dir.rename(&copy, &to.dir, &to.name, existing).at(&to.shown));
    if copied.is_err() {
        discard(&to.dir, &copy, kind);
    }
    copied?;
    remove_tree(scope, &from.dir, &from.name, kind, &from.shown).map(drop)
}

/// Removes a tree of this call's own making, whose temporary name the guard knows nothing of.
pub(crate) fn discard(dir: &Arc<Dir>, name: &OsStr, kind: Kind) {
    if let Ok(scope) = Scope::unrestricted() {
        let _ = remove_tree(&scope, dir, name, kind, dir.path());
    }
}

struct Side<'a> {
    dir: &'a Arc<Dir>,
    name: &'a OsStr,
    /// For the source, as the caller knows it; for the copy, where it will really be.
    path: &'a Path,
}

fn copy_tree(scope: &Scope, from: &Side, to: &Side) -> Result<()> {
    let shown = from.path;
    scope.check(Operation::Read, &from.dir.path().join(from.name), shown)?;
    scope.check(Operation::Write, to.path, shown)?;
    let meta = from.dir.stat(from.name).at(shown)?;
    match meta.kind {
        Kind::File => {
            let (file, meta) = from.dir.open_file(from.name).at(shown)?;
            let mut staged = Staged::new(scope, to.dir, FileMode::Exactly(meta.mode)).at(shown)?;
            for_each_chunk(&file, shown, Error::from_io, |chunk| staged.write(chunk).at(shown))?;
            file.metadata().and_then(|old| staged.file().set_modified(old.modified()?)).at(shown)?;
            staged.put(to.dir, to.name, Existing::Refuse).at(shown)
        }
        Kind::Link => to.dir.make_link(to.name, &from.dir.read_link(from.name).at(shown)?).at(shown),
        Kind::Directory => {
            to.dir.make_directory(to.name, 0o700).at(shown)?;
            let (source, copy) = (from.dir.enter(from.name).at(shown)?, to.dir.enter(to.name).at(shown)?);
            for (name, _) in &source.entries().at(shown)? {
                let from = Side { dir: &source, name, path: &shown.join(name) };
                copy_tree(scope, &from, &Side { dir: &copy, name, path: &to.path.join(name) })?;
            }
            to.dir.set_mode(to.name, meta.mode).at(shown)
        }
        Kind::Other => Err(Error::NotAFile { path: show(shown) }),
    }
}
