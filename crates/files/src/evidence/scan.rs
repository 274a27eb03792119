//! Taking a snapshot, reading only the files that may have changed.

use std::{
    ffi::OsStr,
    io::Read,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    snapshot::{Content, Record, Snapshot},
    store::{Space, Store},
};
use crate::{
    Error, Operation, Result,
    confine::{Dir, Kind, Last, Meta, Scope, Stamp, Walk},
    limits,
    patch::{BlobId, git_mode},
    path,
    stream::{Sha256, finish, hash_chunks, load, within_transfer_limit},
    text,
};

pub(super) struct Scanner<'a> {
    store: &'a Store,
    space: &'a mut Space,
    /// Earlier snapshots, whose records stand for files that have not changed.
    known: &'a [Arc<Snapshot>],
    records: Vec<Record>,
    path_bytes: usize,
    bytes_read: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(store: &'a Store, space: &'a mut Space, known: &'a [Arc<Snapshot>]) -> Self {
        let records = Vec::with_capacity(known.first().map_or(0, |snapshot| snapshot.records.len()));
        Self { store, space, known, records, path_bytes: 0, bytes_read: 0 }
    }

    pub fn scan(mut self, scope: &Scope, top: &Arc<Dir>, baseline: Option<&Snapshot>) -> Result<Snapshot> {
        let mut walk = Walk::tracked(scope, top.clone());
        for entry in walk.by_ref().filter(|entry| entry.kind != Kind::Directory) {
            self.add(top, &entry.dir, &entry.name, &entry.relative)?;
        }
        let by_name = |a: &Record, b: &Record| a.name.cmp(&b.name);
        self.records.sort_by(by_name);

        let walked = self.records.len();
        for old in baseline.iter().flat_map(|baseline| &baseline.records) {
            if self.records[..walked].binary_search_by(|record| by_name(record, old)).is_err()
                && let Ok(place) = scope.resolve_in(top, old.path(), old.path(), Last::Keep, Operation::Read)
                && place.meta.is_some()
                && place.real == top.path().join(old.path())
            {
                self.add(top, &place.dir, &place.name, old.path())?;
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
        if let Some(record) = known.find(|record| record.settled && record.stamp == meta.stamp) {
            self.records.push(record.clone());
            return Ok(());
        }
        let content = self.read(dir, name, &meta);
        within_transfer_limit(self.bytes_read, top.path())?;
        let mode = match meta.kind {
            Kind::Link => git_mode::LINK,
            _ if meta.mode & 0o100 == 0 => git_mode::FILE,
            _ => git_mode::EXECUTABLE,
        };
        let settled = content.is_some() && is_settled(&meta.stamp, now);
        self.records.push(Record { name: key.into(), mode, stamp: meta.stamp, settled, content });
        Ok(())
    }

    fn read(&mut self, dir: &Dir, name: &OsStr, meta: &Meta) -> Option<Content> {
        if meta.kind == Kind::Link {
            return Some(self.keep(path::as_bytes(&dir.read_link(name).ok()?)));
        }
        let (file, meta) = dir.open_file(name).ok().filter(|(_, meta)| meta.size() <= limits::TRACKED_FILE_BYTES)?;
        self.bytes_read += meta.size();
        if meta.size() <= limits::TEXT_BYTES as u64 {
            return Some(self.keep(&load(&file, &meta, dir.path()).ok()?));
        }
        let mut id = BlobId::hasher(meta.size());
        let hashed = hash_chunks(file.take(meta.size()), dir.path(), Error::from_io, |chunk| {
            id.update(chunk);
            Ok(())
        });
        let (size, sha256) = hashed.ok().filter(|(size, _)| *size == meta.size())?;
        Some(Content { sha256, id: BlobId(finish(id)), size, is_text: false })
    }

    fn keep(&mut self, content: &[u8]) -> Content {
        let (sha256, is_text) = (Sha256::of(content), !text::is_binary(content));
        if is_text && !content.is_empty() {
            self.store.offer(sha256, content, self.space);
        }
        Content { sha256, id: BlobId::of(content), size: content.len() as u64, is_text }
    }
}

/// File times come from a clock that moves in ticks, so a second write within one tick leaves the stamp as it was. A
/// stamp can be trusted only if its tick had passed before the file was read.
fn is_settled(stamp: &Stamp, read_at: SystemTime) -> bool {
    let whole_seconds = stamp.changed_nanos % 1_000_000_000 == 0;
    let longest_tick = if whole_seconds { Duration::from_secs(2) } else { Duration::from_millis(50) };
    let changed = Duration::from_nanos(stamp.changed_nanos.try_into().unwrap_or_default());
    SystemTime::UNIX_EPOCH + changed + longest_tick < read_at
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_trusted_only_after_its_tick_has_passed() {
        let settled = |changed_millis: i64, read_millis| {
            let stamp = Stamp { inode: 1, size: 1, modified_nanos: 0, changed_nanos: changed_millis * 1_000_000 };
            is_settled(&stamp, SystemTime::UNIX_EPOCH + Duration::from_millis(read_millis))
        };
        let cases = [(5001, 5010), (5001, 5100), (5000, 6000), (5000, 7100), (9001, 5000)];
        assert_eq!(cases.map(|(changed, read)| settled(changed, read)), [false, true, false, true, false]);
    }
}
