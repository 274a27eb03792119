//! Stat and List.

use std::{ffi::OsStr, io, path::Path, sync::Arc};

use prost_types::Timestamp;
use thimble_proto::v1::{FileInfo, FileKind, ListRequest, ListResponse, StatRequest, StatResponse};

use crate::{
    Files, Guard, Operation, Result,
    confine::{Dir, Kind, Last, Meta, Scope},
    error::At,
    limits,
    path::{self, show},
    reply::Page,
    stream::Sha256,
};

impl Files {
    pub fn stat(&self, guard: &dyn Guard, request: &StatRequest) -> Result<StatResponse> {
        let scope = self.scope(guard)?;
        let last = if request.no_follow { Last::Keep } else { Last::Follow };
        let place = scope.resolve(&self.absolute(&request.path)?, last, Operation::Read)?;
        let mut meta = place.existing()?;
        let mut sha256 = String::new();
        if request.hash && meta.kind == Kind::File {
            let file;
            (file, meta) = place.open_file()?;
            sha256 = Sha256::of_file(&file, &meta, &place.shown)?.hex();
        }
        let info = describe(&scope, &place.dir, &place.name, &meta, &place.shown).at(&place.shown)?;
        Ok(StatResponse { info: Some(info), real_path: show(&place.real), sha256 })
    }

    pub fn list(&self, guard: &dyn Guard, request: &ListRequest) -> Result<ListResponse> {
        let scope = self.scope(guard)?;
        let place = scope.resolve(&self.absolute(&request.path)?, Last::Follow, Operation::Read)?;
        let dir = place.open_directory()?;
        let start_after = path::parse(&request.start_after)?;
        let start_after = start_after.file_name().unwrap_or_default();
        let mut page = Page::new(request.max_entries, limits::REPLY_BYTES);
        for (name, _) in dir.entries().at(&place.shown)? {
            if name.as_os_str() > start_after
                && scope.allows(Operation::Read, &dir.path().join(&name))
                && let Some(info) = describe_entry(&scope, &dir, &name, &place.shown.join(&name))
                && !page.push(info)
            {
                break;
            }
        }
        Ok(ListResponse { entries: page.items, truncated: page.truncated })
    }
}

/// `None` if the entry has gone since it was listed, or is reserved.
pub(crate) fn describe_entry(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, shown: &Path) -> Option<FileInfo> {
    describe(scope, dir, name, &dir.stat(name).ok()?, shown).ok()
}

fn describe(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, meta: &Meta, shown: &Path) -> io::Result<FileInfo> {
    const SECOND: i64 = 1_000_000_000;
    let modified = meta.stamp.modified_nanos;
    let nanos = modified.rem_euclid(SECOND).try_into().unwrap_or_default();
    let mut info = FileInfo {
        path: show(shown),
        kind: file_kind(meta.kind).into(),
        size: meta.size(),
        mode: meta.mode,
        modified_at: Some(Timestamp { seconds: modified.div_euclid(SECOND), nanos }),
        ..FileInfo::default()
    };
    if meta.kind == Kind::Link {
        info.link_target = show(dir.read_link(name)?);
        let target = scope.resolve_in(dir, name.as_ref(), shown, Last::Follow, Operation::Read);
        info.set_target_kind(target.ok().and_then(|place| place.kind()).map_or(FileKind::Unspecified, file_kind));
    }
    Ok(info)
}

fn file_kind(kind: Kind) -> FileKind {
    match kind {
        Kind::File => FileKind::File,
        Kind::Directory => FileKind::Directory,
        Kind::Link => FileKind::Symlink,
        Kind::Other => FileKind::Other,
    }
}
