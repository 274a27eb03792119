//! The directories that a restore works in. Each is open to its owner meanwhile, and gets its mode and time last.

use std::{collections::BTreeMap, ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use thimble_proto::internal::Entry;

use super::listing;
use crate::{
    Operation, Result,
    confine::{Dir, FinalLink, Kind, ResolvedPath, Scope},
    error::At,
};

const OWNER: u32 = 0o700;

#[derive(Clone, Copy)]
struct Attributes {
    mode: u32,
    modified_nanos: i64,
}

pub(super) struct Directories {
    top: ResolvedPath,
    /// The top, and the directories from there to the one that was opened last, each with its name.
    opened: Vec<(Vec<u8>, Arc<Dir>)>,
    /// What each directory is to be left with, by path.
    attributes: BTreeMap<Vec<u8>, Attributes>,
}

impl Directories {
    pub fn new(top: &Path) -> Result<Self> {
        let top = Scope::unrestricted()?.resolve(top, FinalLink::Follow, Operation::Write)?;
        if let Some(meta) = top.meta.filter(|meta| meta.mode & OWNER != OWNER) {
            top.dir.set_mode(&top.name, meta.mode | OWNER).at(&top.display_path)?;
        }
        let opened = vec![(Vec::new(), top.open_directory()?)];
        Ok(Self { top, opened, attributes: BTreeMap::new() })
    }

    pub fn top(&self) -> &Path {
        &self.top.display_path
    }

    /// The directory that holds a path. No link is followed on the way.
    pub fn parent_of<'p>(&mut self, path: &'p [u8]) -> io::Result<(Arc<Dir>, &'p OsStr)> {
        let (parent, name) = listing::split(path);
        let mut depth = 0;
        let mut end = 0;
        for step in listing::names(parent).filter(|step| !step.is_empty()) {
            depth += 1;
            end += step.len() + 1;
            if self.opened.get(depth).is_none_or(|(opened, _)| opened != step) {
                self.opened.truncate(depth);
                let dir = self.enter(&self.opened[depth - 1].1.clone(), &parent[..end - 1])?;
                self.opened.push((step.to_owned(), dir));
            }
        }
        self.opened.truncate(depth + 1);
        Ok((self.opened[depth].1.clone(), name))
    }

    /// A directory that the archive leaves alone keeps its mode and time, whatever is done inside it.
    fn enter(&mut self, parent: &Arc<Dir>, path: &[u8]) -> io::Result<Arc<Dir>> {
        let (_, name) = listing::split(path);
        if !self.attributes.contains_key(path) {
            let meta = open_to_owner(parent, name)?;
            self.attributes.insert(path.to_owned(), meta);
        }
        parent.enter(name)
    }

    pub fn make(&mut self, entry: &Entry) -> io::Result<()> {
        let (parent, name) = self.parent_of(&entry.path)?;
        if !parent.make_directory(name, OWNER)? {
            // A pipe or a socket, which no listing has, may have taken the name.
            if parent.stat(name)?.kind != Kind::Directory {
                parent.remove(name, Kind::File)?;
                parent.make_directory(name, OWNER)?;
            }
            open_to_owner(&parent, name)?;
        }
        let attributes = Attributes { mode: entry.mode, modified_nanos: entry.modified_nanos };
        self.attributes.insert(entry.path.to_vec(), attributes);
        Ok(())
    }

    pub fn remove(&mut self, path: &[u8]) -> io::Result<()> {
        let (parent, name) = self.parent_of(path)?;
        remove_all(&parent, name)
    }

    /// Innermost first, since a directory can be reached only while its parent is open to its owner.
    pub fn finish(mut self) -> Result<()> {
        while let Some((path, attributes)) = self.attributes.pop_last() {
            let outcome = self.parent_of(&path).and_then(|(parent, name)| {
                parent.set_modified(name, attributes.modified_nanos)?;
                parent.set_mode(name, attributes.mode)
            });
            outcome.at(&self.top().join(OsStr::from_bytes(&path)))?;
        }
        if let Some(meta) = self.top.meta.filter(|meta| meta.mode & OWNER != OWNER) {
            self.top.dir.set_mode(&self.top.name, meta.mode).at(self.top())?;
        }
        Ok(())
    }
}

/// Returns what the directory had before.
fn open_to_owner(parent: &Dir, name: &OsStr) -> io::Result<Attributes> {
    let meta = parent.stat(name)?;
    if meta.kind == Kind::Directory && meta.mode & OWNER != OWNER {
        parent.set_mode(name, meta.mode | OWNER)?;
    }
    Ok(Attributes { mode: meta.mode, modified_nanos: meta.stamp.modified_nanos })
}

/// Removes a name with all that it holds, if it is there.
pub(super) fn remove_all(parent: &Arc<Dir>, name: &OsStr) -> io::Result<()> {
    let kind = match parent.stat(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found?.kind,
    };
    if kind == Kind::Directory {
        open_to_owner(parent, name)?;
        let dir = parent.enter(name)?;
        for (inner, _) in dir.entries()? {
            remove_all(&dir, &inner)?;
        }
    }
    parent.remove(name, kind)
}
