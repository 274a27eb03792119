//! Writes an archive of either format as one plain tar.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    mem::ManuallyDrop,
    path::Path,
};

use bytes::Bytes;
use tar::{Archive, Builder, EntryType, Header};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::{Entry, EntryKind, Part},
};

use super::{Fetch, chunk, chunks_of, listing, malformed, next_chunk};
use crate::{
    archive::read_limit::{LimitedReader, ReadLimit},
    limits, path,
};

const BLOCK: u64 = 512;
const NANOS: i64 = 1_000_000_000;

/// A sandbox wrote the archive, and someone will unpack the tar on a machine of their own. So no entry is written
/// twice, or anywhere but in a directory of the tar.
pub struct TarWriter<'a> {
    /// Dropping a builder writes the end-of-archive marker, which would make a failed export look whole.
    builder: ManuallyDrop<Builder<&'a mut dyn Write>>,
    /// The directory of the tar that entries go in.
    top: &'a str,
    /// The entries in it so far, by a hash of their path.
    written: HashMap<u64, EntryKind>,
    hasher: RandomState,
}

impl<'a> TarWriter<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        let builder = ManuallyDrop::new(Builder::new(out));
        Self { builder, top: "", written: HashMap::new(), hasher: RandomState::new() }
    }

    /// Puts the entries that follow in a directory of this name.
    pub fn enter(&mut self, top: &'a str, modified_seconds: i64) -> Result<()> {
        self.top = top;
        self.written.clear();
        let directory = Entry { mode: 0o755, modified_nanos: modified_seconds * NANOS, ..Entry::default() };
        self.builder.append_data(&mut header(EntryType::Directory, &directory), top, io::empty()).map_err(broke_off)
    }

    pub fn add_parts<'p>(&mut self, parts: impl Iterator<Item = &'p Part> + Clone, fetch: Fetch<'_>) -> Result<()> {
        let mut chunks = fetch(parts.clone().flat_map(chunks_of).collect());
        for part in parts {
            let entries = listing::decode(&next_chunk(&mut chunks)?)?;
            let mut pieces = chunks.by_ref().take(chunk::pieces_of(part).count());
            let mut content = Bytes::new();
            for entry in entries {
                let takes_content = self.add_header(&entry)?;
                let mut missing = entry.size;
                while missing > 0 {
                    if content.is_empty() {
                        content = chunk::decompress(&next_chunk(&mut pieces)?)?;
                    }
                    let own = content.split_to(content.len().min(missing.try_into().unwrap_or(usize::MAX)));
                    missing -= own.len() as u64;
                    if takes_content {
                        self.builder.get_mut().write_all(&own).map_err(broke_off)?;
                    }
                }
                if takes_content {
                    self.pad(entry.size)?;
                }
            }
            if pieces.next().is_some() {
                return Err(malformed("a part has more content than its listing names"));
            }
        }
        Ok(())
    }

    /// Adds the entries of a tar of format 1.
    pub fn add_tar(&mut self, tar: impl Read) -> Result<()> {
        let read_limit = ReadLimit::default();
        let unreadable = |error| Refusal::from(read_limit.convert_error(Path::new(self.top), error));
        let mut archive = Archive::new(LimitedReader { inner: tar, read_limit: &read_limit });
        read_limit.allow(limits::TAR_HEADER_BYTES);
        for found in archive.entries().map_err(unreadable)? {
            let mut found = found.map_err(unreadable)?;
            let entry = entry_of(&found)?;
            read_limit.allow(u64::MAX);
            if self.add_header(&entry)? {
                let copied = io::copy(&mut found, self.builder.get_mut()).map_err(broke_off)?;
                if copied != entry.size {
                    return Err(malformed("a file is cut short"));
                }
                self.pad(copied)?;
            }
            read_limit.allow(limits::TAR_HEADER_BYTES);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.builder.finish().map_err(broke_off)
    }

    /// Returns whether the entry's content must follow.
    fn add_header(&mut self, entry: &Entry) -> Result<bool> {
        let kind_at = |path: &[u8]| self.written.get(&self.hasher.hash_one(path)).copied();
        let (parent, _) = listing::split(&entry.path);
        let has_parent = parent.is_empty() || kind_at(parent) == Some(EntryKind::Directory);
        if !has_parent || kind_at(&entry.path).is_some() || self.written.len() == limits::TREE_ENTRIES {
            return Err(malformed("an entry is repeated, or lies in no directory"));
        }
        let is_hard_link = entry.kind() == EntryKind::File && kind_at(&entry.target) == Some(EntryKind::File);
        self.written.insert(self.hasher.hash_one(&*entry.path), entry.kind());

        let in_tar = |relative: &[u8]| Path::new(self.top).join(path::from_bytes(relative));
        let name = in_tar(&entry.path);
        let builder = &mut self.builder;
        if entry.modified_nanos % NANOS != 0 || entry.modified_nanos < 0 {
            builder
                .append_pax_extensions([("mtime", decimal_seconds(entry.modified_nanos).as_bytes())])
                .map_err(broke_off)?;
        }
        let appended = match entry.kind() {
            EntryKind::File if is_hard_link => {
                builder.append_link(&mut header(EntryType::Link, entry), name, in_tar(&entry.target))
            }
            EntryKind::File => builder.append_data(&mut header(EntryType::Regular, entry), name, io::empty()),
            EntryKind::Symlink => {
                builder.append_link(&mut header(EntryType::Symlink, entry), name, path::from_bytes(&entry.target))
            }
            EntryKind::Directory | EntryKind::Unspecified => {
                builder.append_data(&mut header(EntryType::Directory, entry), name, io::empty())
            }
        };
        appended.map_err(broke_off)?;
        Ok(entry.kind() == EntryKind::File && !is_hard_link)
    }

    fn pad(&mut self, size: u64) -> Result<()> {
        let mut zeros = io::repeat(0).take(size.next_multiple_of(BLOCK) - size);
        io::copy(&mut zeros, self.builder.get_mut()).map(drop).map_err(broke_off)
    }
}

fn header(kind: EntryType, entry: &Entry) -> Header {
    let size = if kind == EntryType::Regular { entry.size } else { 0 };
    crate::archive::pack::header(kind, entry.mode, entry.modified_nanos, size)
}

fn decimal_seconds(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", (nanos / NANOS).abs(), (nanos % NANOS).abs())
}

fn entry_of(found: &tar::Entry<impl Read>) -> Result<Entry> {
    let kind = match found.header().entry_type() {
        EntryType::Regular | EntryType::Link => EntryKind::File,
        EntryType::Directory => EntryKind::Directory,
        EntryType::Symlink => EntryKind::Symlink,
        _ => EntryKind::Unspecified,
    };
    let path = found.path_bytes();
    let seconds = found.header().mtime().unwrap_or_default().try_into().unwrap_or(i64::MAX);
    let entry = Entry {
        path: Bytes::copy_from_slice(path.strip_suffix(b"/").unwrap_or(&path)),
        kind: kind.into(),
        mode: found.header().mode().unwrap_or_default() & 0o777,
        modified_nanos: seconds.saturating_mul(NANOS),
        size: found.size(),
        digest: Bytes::new(),
        target: found.link_name_bytes().unwrap_or_default().into_owned().into(),
    };
    if listing::is_valid(&entry) { Ok(entry) } else { Err(malformed("an entry is not valid")) }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to map_err")]
fn broke_off(error: io::Error) -> Refusal {
    Reason::Interrupted.because(format!("The export broke off: {error}."))
}
