//! Working out what a patch makes of each file, before any is touched.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use thimble_proto::v1::FileChange;

use super::{BlobId, git_mode, hunks, parse::FilePatch};
use crate::{
    Error, Operation, Result,
    confine::{FileMode, Kind, Last, Place, Scope, Stamp},
    error::At,
    limits,
    path::{self, show},
    reply::{Page, file_change},
    stream::{Sha256, load, within_load_limit},
};

/// What a file or link holds.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Version {
    pub content: Bytes,
    /// `None` for a link.
    pub mode: Option<FileMode>,
}

pub(super) struct Change {
    /// As the patch names it.
    pub named: PathBuf,
    pub shown: PathBuf,
    pub before: Option<(Version, Stamp)>,
    pub after: Option<Version>,
}

/// By real path, so that two names for one file are one change.
pub(super) type Changes = BTreeMap<PathBuf, Change>;

pub(super) struct Plan<'a> {
    scope: &'a Scope<'a>,
    base: &'a Path,
    changes: Changes,
    /// The real paths of what the patch has removed so far, by the names that it gave them.
    removed: HashMap<PathBuf, PathBuf>,
    bytes_held: usize,
}

impl<'a> Plan<'a> {
    pub fn new(scope: &'a Scope<'a>, base: &'a Path) -> Self {
        Self { scope, base, changes: Changes::new(), removed: HashMap::new(), bytes_held: 0 }
    }

    pub fn add(&mut self, patch: &FilePatch) -> Result<()> {
        let named = patch.old_path.as_deref().or(patch.new_path.as_deref()).unwrap_or(self.base);
        let in_place = patch.old_path == patch.new_path;
        // A patch for a file goes through a link to it. Anything else is about the name itself.
        let last = if in_place && patch.old_mode != Some(git_mode::LINK) { Last::Follow } else { Last::Keep };
        let old = patch.old_path.as_deref().map_or(Ok(None), |old_path| self.take_old(patch, old_path, last))?;
        let content = patched(patch, old.as_ref().map(|old| old.content.clone()).unwrap_or_default());
        let content = content.map_err(|cause| failed(named, &cause))?;
        within_load_limit(content.len(), named)?;
        self.hold(content.len(), named)?;

        let Some(new_path) = &patch.new_path else {
            let had_content = patch.binary.is_some() || !patch.hunks.is_empty();
            let cause = if had_content { "more is in it than the patch deletes" } else { "it is not empty" };
            return if content.is_empty() { Ok(()) } else { Err(failed(named, cause)) };
        };
        let change = self.look_up(new_path, last, Operation::Write)?.1;
        if change.after.is_some() && !in_place {
            return Err(failed(new_path, "it already exists"));
        }
        change.after = Some(Version { content, mode: new_mode(patch.new_mode, old.as_ref()) });
        Ok(())
    }

    /// What the patch starts from, which it may also remove.
    fn take_old(&mut self, patch: &FilePatch, named: &Path, last: Last) -> Result<Option<Version>> {
        let scope = self.scope;
        let (real, change) = self.look_up(named, last, Operation::Read)?;
        // Git describes a copy by the file as it was, even if the same patch changes that file too.
        let original = change.before.as_ref().filter(|_| patch.is_copy).map(|(version, _)| version);
        let old = original.or(change.after.as_ref()).cloned();
        if old.is_none() && !patch.may_create() {
            return Err(failed(named, "there is no such file"));
        }
        if patch.removes_old() {
            scope.check(Operation::Delete, &real, &change.shown)?;
            change.after = None;
            self.removed.insert(named.to_owned(), real);
        }
        Ok(old)
    }

    fn look_up(&mut self, named: &Path, last: Last, access: Operation) -> Result<(PathBuf, &mut Change)> {
        let shown = path::join(self.base, named);
        let mut before = None;
        let real = if let Some(real) = self.below_removed(named) {
            self.scope.check(access, &real, &shown)?;
            real
        } else {
            let place = self.scope.resolve(&shown, last, access)?;
            if !self.changes.contains_key(&place.real) {
                before = self.read(&place)?;
            }
            place.real
        };
        let after = before.as_ref().map(|(version, _)| version.clone());
        let change = Change { named: named.to_owned(), shown, before, after };
        Ok((real.clone(), self.changes.entry(real).or_insert(change)))
    }

    /// A path below a file or link that the patch removes is in a directory that will take its place.
    fn below_removed(&self, named: &Path) -> Option<PathBuf> {
        named.ancestors().skip(1).find_map(|ancestor| {
            let below = named.strip_prefix(ancestor).ok().filter(|below| below.iter().all(|name| name != ".."))?;
            Some(self.removed.get(ancestor)?.join(below))
        })
    }

    /// A directory counts as nothing here. Whether it may give way to a file is seen once the deletions are done.
    fn read(&mut self, place: &Place) -> Result<Option<(Version, Stamp)>> {
        let Some(meta) = place.meta.filter(|meta| meta.kind != Kind::Directory) else { return Ok(None) };
        self.scope.check(Operation::Read, &place.real, &place.shown)?;
        if meta.kind == Kind::Link {
            let target = place.dir.read_link(&place.name).at(&place.shown)?;
            return Ok(Some((Version { content: path::as_bytes(&target).to_vec().into(), mode: None }, meta.stamp)));
        }
        let (file, meta) = place.open_file()?;
        let content = load(&file, &meta, &place.shown)?;
        self.hold(content.len(), &place.shown)?;
        Ok(Some((Version { content: content.into(), mode: Some(FileMode::Exactly(meta.mode)) }, meta.stamp)))
    }

    fn hold(&mut self, bytes: usize, path: &Path) -> Result<()> {
        self.bytes_held += bytes;
        if self.bytes_held > limits::PATCH_BYTES {
            return Err(Error::too_large(path, limits::PATCH_BYTES, "bytes in the files of one patch"));
        }
        Ok(())
    }

    /// Without the files that end as they began.
    pub fn finish(mut self) -> Changes {
        self.changes.retain(|_, change| change.before.as_ref().map(|(version, _)| version) != change.after.as_ref());
        self.changes
    }
}

pub(super) fn failed(named: &Path, cause: &str) -> Error {
    Error::PatchFailed { path: show(named), cause: cause.to_owned() }
}

fn patched(patch: &FilePatch, old: Bytes) -> Result<Bytes, String> {
    let Some(binary) = &patch.binary else {
        return if patch.hunks.is_empty() { Ok(old) } else { hunks::apply(&old, &patch.hunks).map(Bytes::from) };
    };
    // A binary hunk has no context, so only the name of the old content can show that it is for this file.
    if patch.old_path.is_some() && BlobId::of(&old).to_string() != patch.old_id {
        return Err("its content is not what the binary patch was made from".into());
    }
    binary.apply(&old).map(Bytes::from).ok_or_else(|| "the binary data is damaged or too large".into())
}

/// Git knows only whether a file is executable, so the other bits of an existing mode are kept.
fn new_mode(asked: Option<u32>, old: Option<&Version>) -> Option<FileMode> {
    match (asked, old.map(|old| old.mode)) {
        (Some(git_mode::LINK), _) => None,
        (None, Some(unchanged)) => unchanged,
        (Some(git_mode::EXECUTABLE), Some(Some(FileMode::Exactly(bits)))) => {
            Some(FileMode::Exactly(bits | (bits & 0o444) >> 2))
        }
        (Some(_), Some(Some(FileMode::Exactly(bits)))) => Some(FileMode::Exactly(bits & !0o111)),
        (Some(git_mode::EXECUTABLE), _) => Some(FileMode::LessUmask(0o777)),
        _ => Some(FileMode::LessUmask(0o666)),
    }
}

pub(super) fn report(changes: &Changes) -> Vec<FileChange> {
    let hash = |version: &Version| Sha256::of(&version.content);
    let mut page = Page::new(0, limits::REPLY_BYTES);
    for change in changes.values() {
        let before = change.before.as_ref().map(|(version, _)| hash(version));
        page.push(file_change(&change.named, before, change.after.as_ref().map(hash)));
    }
    page.items
}
