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
    confine::{FileMode, FinalLink, Kind, ResolvedPath, Scope, Stamp},
    error::At,
    limits,
    path::{self, show},
    reply::{Page, file_change},
    stream::{Sha256, check_load_limit, load},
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
    pub path_in_patch: PathBuf,
    pub display_path: PathBuf,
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
        let path_in_patch = patch.old_path.as_deref().or(patch.new_path.as_deref()).unwrap_or(self.base);
        let in_place = patch.old_path == patch.new_path;
        // A change to a file's content follows a link to it. Creating, deleting, renaming or copying does not, and
        // neither does a change to a link.
        let final_link =
            if in_place && patch.old_mode != Some(git_mode::LINK) { FinalLink::Follow } else { FinalLink::NoFollow };
        let old = match &patch.old_path {
            Some(old_path) => self.take_old(patch, old_path, final_link)?,
            None => None,
        };
        let old_content = old.as_ref().map(|old| old.content.clone()).unwrap_or_default();
        let content = patched(patch, old_content).map_err(|cause| patch_failed(path_in_patch, &cause))?;
        check_load_limit(content.len(), path_in_patch)?;
        self.count_bytes_held(content.len(), path_in_patch)?;

        let Some(new_path) = &patch.new_path else {
            let had_content = patch.binary.is_some() || !patch.hunks.is_empty();
            let cause = if had_content { "more is in it than the patch deletes" } else { "it is not empty" };
            return if content.is_empty() { Ok(()) } else { Err(patch_failed(path_in_patch, cause)) };
        };
        let (_, change) = self.look_up(new_path, final_link, Operation::Write)?;
        if change.after.is_some() && !in_place {
            return Err(patch_failed(new_path, "it already exists"));
        }
        change.after = Some(Version { content, mode: new_mode(patch.new_mode, old.as_ref()) });
        Ok(())
    }

    /// The version that the patch starts from. If the patch deletes or renames the file, its removal is planned too.
    fn take_old(&mut self, patch: &FilePatch, path_in_patch: &Path, final_link: FinalLink) -> Result<Option<Version>> {
        let scope = self.scope;
        let (real_path, change) = self.look_up(path_in_patch, final_link, Operation::Read)?;
        // Git describes a copy by the file as it was, even if the same patch changes that file too.
        let old = match &change.before {
            Some((original, _)) if patch.is_copy => Some(original.clone()),
            Some(_) | None => change.after.clone(),
        };
        if old.is_none() && !patch.may_create() {
            return Err(patch_failed(path_in_patch, "there is no such file"));
        }
        if patch.removes_old() {
            scope.check(Operation::Delete, &real_path, &change.display_path)?;
            change.after = None;
            self.removed.insert(path_in_patch.to_owned(), real_path);
        }
        Ok(old)
    }

    /// The real path of a file and the change planned for it so far. The file is read when it is first named.
    fn look_up(
        &mut self,
        path_in_patch: &Path,
        final_link: FinalLink,
        access: Operation,
    ) -> Result<(PathBuf, &mut Change)> {
        let display_path = path::join(self.base, path_in_patch);
        let mut before = None;
        let real_path = if let Some(real_path) = self.below_removed(path_in_patch) {
            self.scope.check(access, &real_path, &display_path)?;
            real_path
        } else {
            let resolved = self.scope.resolve(&display_path, final_link, access)?;
            if !self.changes.contains_key(&resolved.real_path) {
                before = self.read(&resolved)?;
            }
            resolved.real_path
        };
        let after = before.as_ref().map(|(version, _)| version.clone());
        let change = Change { path_in_patch: path_in_patch.to_owned(), display_path, before, after };
        Ok((real_path.clone(), self.changes.entry(real_path).or_insert(change)))
    }

    /// The real path of `path_in_patch`, if it lies below a file or link that the patch removes. A directory will
    /// replace that, so the path cannot be followed on disk yet.
    fn below_removed(&self, path_in_patch: &Path) -> Option<PathBuf> {
        path_in_patch.ancestors().skip(1).find_map(|ancestor| {
            let below = path_in_patch.strip_prefix(ancestor).ok()?;
            if below.iter().any(|name| name == "..") {
                return None;
            }
            Some(self.removed.get(ancestor)?.join(below))
        })
    }

    /// `None` for a directory too. Whether a file may replace it is checked in `commit`, once the deletions are done.
    fn read(&mut self, resolved: &ResolvedPath) -> Result<Option<(Version, Stamp)>> {
        let Some(meta) = resolved.meta.filter(|meta| meta.kind != Kind::Directory) else { return Ok(None) };
        self.scope.check(Operation::Read, &resolved.real_path, &resolved.display_path)?;
        if meta.kind == Kind::Link {
            let target = resolved.dir.read_link(&resolved.name).at(&resolved.display_path)?;
            let version = Version { content: path::as_bytes(&target).to_vec().into(), mode: None };
            return Ok(Some((version, meta.stamp)));
        }
        let (file, meta) = resolved.open_file()?;
        let content = load(&file, &meta, &resolved.display_path)?;
        self.count_bytes_held(content.len(), &resolved.display_path)?;
        let version = Version { content: content.into(), mode: Some(FileMode::Exactly(meta.mode)) };
        Ok(Some((version, meta.stamp)))
    }

    fn count_bytes_held(&mut self, bytes: usize, path: &Path) -> Result<()> {
        self.bytes_held += bytes;
        if self.bytes_held > limits::PATCH_BYTES {
            return Err(Error::too_large(path, limits::PATCH_BYTES, "bytes in the files of one patch"));
        }
        Ok(())
    }

    /// The planned changes, without the files that end as they began.
    pub fn finish(mut self) -> Changes {
        self.changes.retain(|_, change| change.before.as_ref().map(|(version, _)| version) != change.after.as_ref());
        self.changes
    }
}

pub(super) fn patch_failed(path_in_patch: &Path, cause: &str) -> Error {
    Error::PatchFailed { path: show(path_in_patch), cause: cause.to_owned() }
}

fn patched(patch: &FilePatch, old: Bytes) -> Result<Bytes, String> {
    let Some(binary) = &patch.binary else {
        return if patch.hunks.is_empty() { Ok(old) } else { hunks::apply(&old, &patch.hunks).map(Bytes::from) };
    };
    // A binary hunk has no context, so only the old content's object id can show that it is for this file.
    if patch.old_path.is_some() && BlobId::of(&old).to_string() != patch.old_id {
        return Err("its content is not what the binary patch was made from".into());
    }
    binary.apply(&old).map(Bytes::from).ok_or_else(|| "the binary data is damaged or too large".into())
}

/// The mode of the patched file, or `None` for a link.
/// Git knows only whether a file is executable, so the other bits of an existing mode are kept.
fn new_mode(asked: Option<u32>, old: Option<&Version>) -> Option<FileMode> {
    if asked == Some(git_mode::LINK) {
        return None;
    }
    if asked.is_none()
        && let Some(old) = old
    {
        return old.mode;
    }
    let is_executable = asked == Some(git_mode::EXECUTABLE);
    let mode = match old.and_then(|old| old.mode) {
        // Whoever may read the file may now execute it.
        Some(FileMode::Exactly(bits)) if is_executable => FileMode::Exactly(bits | ((bits & 0o444) >> 2)),
        Some(FileMode::Exactly(bits)) => FileMode::Exactly(bits & !0o111),
        Some(FileMode::LessUmask(_)) | None if is_executable => FileMode::LessUmask(0o777),
        Some(FileMode::LessUmask(_)) | None => FileMode::LessUmask(0o666),
    };
    Some(mode)
}

pub(super) fn report(changes: &Changes) -> Vec<FileChange> {
    let hash = |version: &Version| Sha256::of(&version.content);
    let mut page = Page::new(0, limits::REPLY_BYTES);
    for change in changes.values() {
        let before = change.before.as_ref().map(|(version, _)| hash(version));
        page.push(file_change(&change.path_in_patch, before, change.after.as_ref().map(hash)));
    }
    page.items
}
