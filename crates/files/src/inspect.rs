//! Stat and List.

use std::{ffi::OsStr, io, path::Path, sync::Arc};

use prost_types::Timestamp;
use thimble_proto::v1::{FileInfo, FileKind, ListRequest, ListResponse, StatRequest, StatResponse};

use crate::{
    Files, Guard, Operation, Result,
    confine::{Dir, FinalLink, Kind, Meta, Scope},
    error::At,
    limits,
    path::{self, show},
    reply::Page,
    stream::Sha256,
};

impl Files {
    pub fn stat(&self, guard: &dyn Guard, request: &StatRequest) -> Result<StatResponse> {
        let scope = self.scope(guard)?;
        let final_link = if request.no_follow { FinalLink::NoFollow } else { FinalLink::Follow };
        let path = self.absolute(&request.path)?;
        let resolved = scope.resolve(&path, final_link, Operation::Read)?;
        let mut meta = resolved.require_exists()?;
        let mut sha256 = String::new();
        if request.hash && meta.kind == Kind::File {
            // The file may have changed since it was resolved, so the reply describes the one that is hashed.
            let (file, opened_meta) = resolved.open_file()?;
            meta = opened_meta;
            sha256 = Sha256::of_file(&file, &meta, &resolved.display_path)?.hex();
        }
        let info =
            describe(&scope, &resolved.dir, &resolved.name, &meta, &resolved.display_path).at(&resolved.display_path)?;
        Ok(StatResponse { info: Some(info), real_path: show(&resolved.real_path), sha256 })
    }

    pub fn list(&self, guard: &dyn Guard, request: &ListRequest) -> Result<ListResponse> {
        let scope = self.scope(guard)?;
        let path = self.absolute(&request.path)?;
        let resolved = scope.resolve(&path, FinalLink::Follow, Operation::Read)?;
        let dir = resolved.open_directory()?;
        let start_after = path::parse(&request.start_after)?;
        let start_after = start_after.file_name().unwrap_or_default();
        let mut page = Page::new(request.max_entries, limits::REPLY_BYTES);
        for (name, _) in dir.entries().at(&resolved.display_path)? {
            if name.as_os_str() <= start_after || !scope.allows(Operation::Read, &dir.path().join(&name)) {
                continue;
            }
            let Some(info) = describe_entry(&scope, &dir, &name, &resolved.display_path.join(&name)) else { continue };
            if !page.push(info) {
                break;
            }
        }
        Ok(ListResponse { entries: page.items, truncated: page.truncated })
    }
}

/// `None` if the entry has gone since it was listed, or is reserved.
pub(crate) fn describe_entry(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, display_path: &Path) -> Option<FileInfo> {
    let meta = dir.stat(name).ok()?;
    describe(scope, dir, name, &meta, display_path).ok()
}

fn describe(scope: &Scope, dir: &Arc<Dir>, name: &OsStr, meta: &Meta, display_path: &Path) -> io::Result<FileInfo> {
    const SECOND: i64 = 1_000_000_000;
    let modified = meta.stamp.modified_nanos;
    let nanos = modified.rem_euclid(SECOND).try_into().unwrap_or_default();
    let mut info = FileInfo {
        path: show(display_path),
        kind: file_kind(meta.kind).into(),
        size: meta.size(),
        mode: meta.mode,
        modified_at: Some(Timestamp { seconds: modified.div_euclid(SECOND), nanos }),
        ..FileInfo::default()
    };
    if meta.kind == Kind::Link {
        info.link_target = show(dir.read_link(name)?);
        let target = scope.resolve_in(dir, name.as_ref(), display_path, FinalLink::Follow, Operation::Read);
        let target_kind = target.ok().and_then(|resolved| resolved.kind());
        info.set_target_kind(target_kind.map_or(FileKind::Unspecified, file_kind));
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
