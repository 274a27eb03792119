//! Taking a snapshot, reading only the files that may have changed.

use std::{ffi::OsStr, io::Read, path::Path, sync::Arc, time::SystemTime};

use super::{
    snapshot::{Content, Record, Snapshot},
    store::{Store, StoreUsage},
};
use crate::{
    Error, Operation, Result,
    confine::{Dir, FinalLink, Kind, Meta, Scope, Walk},
    limits,
    patch::{BlobId, git_mode},
    path,
    stream::{Sha256, check_transfer_limit, finish, hash_chunks, load},
    text,
};

pub(super) struct Scanner<'a> {
    store: &'a Store,
    usage: &'a mut StoreUsage,
    /// Earlier snapshots, whose records stand for files that have not changed.
    known: &'a [Arc<Snapshot>],
    records: Vec<Record>,
    path_bytes: usize,
    bytes_read: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(store: &'a Store, usage: &'a mut StoreUsage, known: &'a [Arc<Snapshot>]) -> Self {
        let records = Vec::with_capacity(known.first().map_or(0, |snapshot| snapshot.records.len()));
        Self { store, usage, known, records, path_bytes: 0, bytes_read: 0 }
    }

    pub fn scan(mut self, scope: &Scope, top: &Arc<Dir>, baseline: Option<&Snapshot>) -> Result<Snapshot> {
        let mut walk = Walk::tracked(scope, top.clone());
        for entry in walk.by_ref().filter(|entry| entry.kind != Kind::Directory) {
            self.add(top, &entry.dir, &entry.name, &entry.relative)?;
        }
        let by_name = |a: &Record, b: &Record| a.name.cmp(&b.name);
        self.records.sort_by(by_name);

        // Add the files of the baseline that the walk left out but that are still there, reached through no link.
        let walked = self.records.len();
        for old in baseline.iter().flat_map(|baseline| &baseline.records) {
            if self.records[..walked].binary_search_by(|record| by_name(record, old)).is_err()
                && let Ok(resolved) =
                    scope.resolve_in(top, old.path(), old.path(), FinalLink::NoFollow, Operation::Read)
                && resolved.meta.is_some()
                && resolved.real_path == top.path().join(old.path())
            {
                self.add(top, &resolved.dir, &resolved.name, old.path())?;
            }
        }
        self.records.sort_by(by_name);
        Ok(Snapshot { records: self.records, unreadable: walk.unreadable })
    }

    fn add(&mut self, top: &Dir, dir: &Dir, name: &OsStr, relative: &Path) -> Result<()> {
        let now = SystemTime::now();
        let Ok(meta @ Meta { kind: Kind::File | Kind::Link, .. }) = dir.stat(name) else { return Ok(()) };
        if self.records.len() == limits::TRACKED_FILES {
            return Err(Error::too_large(top.path(), limits::TRACKED_FILES, "files that .gitignore does not name"));
        }
        let key = path::as_bytes(relative);
        self.path_bytes += key.len();
        if self.path_bytes > limits::TRACKED_PATH_BYTES {
            return Err(Error::too_large(top.path(), limits::TRACKED_PATH_BYTES, "bytes in the paths of its files"));
        }
        let mut known = self.known.iter().filter_map(|snapshot| snapshot.get(key));
        if let Some(record) = known.find(|record| record.stamp_is_reliable && record.stamp == meta.stamp) {
            self.records.push(record.clone());
            return Ok(());
        }
        let content = self.read(dir, name, &meta);
        check_transfer_limit(self.bytes_read, top.path())?;
        let mode = match meta.kind {
            Kind::Link => git_mode::LINK,
            _ if meta.mode & 0o100 == 0 => git_mode::FILE,
            _ => git_mode::EXECUTABLE,
        };
        let stamp_is_reliable = content.is_some() && meta.stamp.is_reliable(now);
        self.records.push(Record { name: key.into(), mode, stamp: meta.stamp, stamp_is_reliable, content });
        Ok(())
    }

    fn read(&mut self, dir: &Dir, name: &OsStr, meta: &Meta) -> Option<Content> {
        if meta.kind == Kind::Link {
            let target = dir.read_link(name).ok()?;
            return Some(self.hash_and_store(path::as_bytes(&target)));
        }
        let (file, meta) = dir.open_file(name).ok()?;
        if meta.size() > limits::TRACKED_FILE_BYTES {
            return None;
        }
        self.bytes_read += meta.size();
        if meta.size() <= limits::TEXT_BYTES as u64 {
            let content = load(&file, &meta, dir.path()).ok()?;
            return Some(self.hash_and_store(&content));
        }
        let mut id = BlobId::hasher(meta.size());
        let hashed = hash_chunks(file.take(meta.size()), dir.path(), Error::from_io, |chunk| {
            id.update(chunk);
            Ok(())
        });
        let (size, sha256) = hashed.ok()?;
        if size != meta.size() {
            return None;
        }
        Some(Content { sha256, id: BlobId(finish(id)), size, is_text: false })
    }

    fn hash_and_store(&mut self, content: &[u8]) -> Content {
        let sha256 = Sha256::of(content);
        let is_text = !text::is_binary(content);
        if is_text && !content.is_empty() {
            self.store.try_insert(sha256, content, self.usage);
        }
        Content { sha256, id: BlobId::of(content), size: content.len() as u64, is_text }
    }
}
