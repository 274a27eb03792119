//! The difference between two snapshots, as a list and as a patch.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use thimble_proto::v1::FileChange;

use super::{
    snapshot::{Content, Record, Snapshot},
    store::Store,
};
use crate::{
    Error, Operation, Result,
    confine::{Dir, FinalLink, Scope},
    patch::{
        git_mode,
        render::{BinaryHunkWriter, Section},
    },
    path::{self, show},
    reply::file_change,
    stream::{Sha256, hash_chunks},
};

/// What a patch does with a file that cannot be diffed by lines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Binary {
    /// Says only that it differs.
    Named,
    /// Includes its new content, so that the patch can be applied.
    Included,
}

/// A file as one of the two snapshots has it.
#[derive(Clone, Copy)]
struct Side {
    mode: u32,
    content: Content,
}

#[derive(Clone, Copy)]
struct Difference<'a> {
    path: &'a Path,
    old: Option<Side>,
    new: Option<Side>,
}

pub(super) struct Comparison<'a> {
    scope: &'a Scope<'a>,
    store: Store,
    workspace: Arc<Dir>,
    differences: Vec<Difference<'a>>,
    pub unreadable: BTreeSet<&'a Path>,
}

impl<'a> Comparison<'a> {
    /// Covers only what the guard allows reading.
    pub fn new(scope: &'a Scope<'a>, store: Store, workspace: Arc<Dir>, old: &'a Snapshot, new: &'a Snapshot) -> Self {
        let visible = |path: &Path| scope.allows(Operation::Read, &path::join(workspace.path(), path));
        let unlisted: BTreeSet<&Path> = old.unreadable.iter().chain(&new.unreadable).map(AsRef::as_ref).collect();
        let mut unreadable: BTreeSet<&Path> = unlisted.iter().copied().filter(|path| visible(path)).collect();
        let mut differences = Vec::new();
        let in_new = new.records.iter().map(|record| (record.path(), old.get(&record.name), Some(record)));
        let gone = old.records.iter().filter(|record| new.get(&record.name).is_none());
        let only_in_old = gone.map(|record| (record.path(), Some(record), None));
        for (path, old, new) in in_new.chain(only_in_old) {
            if old.zip(new).is_some_and(|(old, new)| is_same(old, new)) || !visible(path) {
                continue;
            }
            let is_unreadable = |record: &Record| record.content.is_none();
            if old.is_some_and(is_unreadable) || new.is_some_and(is_unreadable) {
                unreadable.insert(path);
                continue;
            }
            // In a directory that could not be listed, a file that was not seen may well have been there.
            let is_on_one_side = old.is_none() || new.is_none();
            if is_on_one_side && path.ancestors().any(|parent| unlisted.contains(parent)) {
                continue;
            }
            let side = |record: &Record| Some(Side { mode: record.mode, content: record.content? });
            differences.push(Difference { path, old: old.and_then(side), new: new.and_then(side) });
        }
        differences.sort_by_key(|difference| path::as_bytes(difference.path));
        Self { scope, store, workspace, differences, unreadable }
    }

    pub fn file_changes(&self) -> impl Iterator<Item = FileChange> {
        let hash = |side: Option<Side>| side.map(|side| side.content.sha256);
        self.differences
            .iter()
            .map(move |difference| file_change(difference.path, hash(difference.old), hash(difference.new)))
    }

    pub fn write_patch(&self, out: &mut impl Write, binary: Binary) -> Result<()> {
        for &difference in &self.differences {
            let is_link = |side: Side| side.mode == git_mode::LINK;
            if difference.old.zip(difference.new).is_some_and(|(old, new)| is_link(old) != is_link(new)) {
                // Git has no way to turn a file into a link but to delete one and create the other.
                self.write_section(out, Difference { new: None, ..difference }, binary)?;
                self.write_section(out, Difference { old: None, ..difference }, binary)?;
            } else {
                self.write_section(out, difference, binary)?;
            }
        }
        Ok(())
    }

    fn write_section(&self, out: &mut impl Write, difference: Difference, binary: Binary) -> Result<()> {
        let Difference { path, old, new } = difference;
        let interrupted = |error| Error::interrupted(path, error);
        let mode = |side: Option<Side>| side.map(|side| side.mode);
        let section = Section { path: path::as_bytes(path), old_mode: mode(old), new_mode: mode(new) };
        if old.zip(new).is_some_and(|(old, new)| old.content.sha256 == new.content.sha256) {
            return section.header(out, None).map_err(interrupted);
        }
        let id = |side: Option<Side>| side.map(|side| side.content.id).unwrap_or_default();
        section.header(out, Some([id(old), id(new)])).map_err(interrupted)?;

        let is_text = [old, new].iter().flatten().all(|side| side.content.is_text);
        if is_text
            && let Some(old_lines) = self.lines(path, old)
            && let Some(new_lines) = self.lines(path, new)
        {
            return section.text_hunks(out, &old_lines, &new_lines).map_err(interrupted);
        }
        if binary == Binary::Named {
            return section.binary_notice(out).map_err(interrupted);
        }
        let mut literal = BinaryHunkWriter::begin(out, new.map_or(0, |new| new.content.size)).map_err(interrupted)?;
        if let Some(new) = new {
            self.read_current(path, new, |chunk| literal.write(chunk).map_err(interrupted))?;
        }
        literal.finish().map_err(interrupted)
    }

    /// The text of one side: from the store, or else from the workspace if the file still has this content.
    fn lines(&self, path: &Path, side: Option<Side>) -> Option<Vec<u8>> {
        let mut lines = Vec::new();
        let Some(side) = side.filter(|side| side.content.size > 0) else { return Some(lines) };
        if let Some(stored) = self.store.get(side.content.sha256) {
            return Some(stored);
        }
        let append = |chunk: &[u8]| {
            lines.extend_from_slice(chunk);
            Ok(())
        };
        self.read_current(path, side, append).ok()?;
        Some(lines)
    }

    /// Fails, after the last chunk, if the file no longer has the content that the snapshot saw.
    fn read_current(&self, path: &Path, side: Side, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let changed = || Error::Changed { path: show(path) };
        let resolved = self.scope.resolve_in(&self.workspace, path, path, FinalLink::NoFollow, Operation::Read)?;
        let hash = if side.mode == git_mode::LINK {
            let target = resolved.dir.read_link(&resolved.name).map_err(|_| changed())?;
            each(path::as_bytes(&target))?;
            Sha256::of(path::as_bytes(&target))
        } else {
            let (file, _) = resolved.open_file().map_err(|_| changed())?;
            let (_, hash) = hash_chunks(file.take(side.content.size), path, Error::from_io, each)?;
            hash
        };
        if hash == side.content.sha256 { Ok(()) } else { Err(changed()) }
    }
}

fn is_same(old: &Record, new: &Record) -> bool {
    match (old.content, new.content) {
        (Some(before), Some(after)) => old.mode == new.mode && before.sha256 == after.sha256,
        _ => old.stamp == new.stamp,
    }
}
