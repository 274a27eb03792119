//! The state of a workspace at one time, and its form on disk.

use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::{confine::Stamp, patch::BlobId, path, stream::Sha256};

#[derive(Default)]
pub(super) struct Snapshot {
    /// Sorted by the bytes of their paths, which is git's order.
    pub records: Vec<Record>,
    /// Directories whose files are unknown.
    pub unreadable: Vec<PathBuf>,
}

/// A file or link.
#[derive(Clone)]
pub(super) struct Record {
    /// The path, relative to the workspace.
    pub name: Box<[u8]>,
    /// One of the modes in [`crate::patch::git_mode`].
    pub mode: u32,
    pub stamp: Stamp,
    /// The stamp was old enough when the file was read that any later write must change it.
    pub stamp_is_reliable: bool,
    /// `None` if the file could not be read.
    pub content: Option<Content>,
}

#[derive(Clone, Copy)]
pub(super) struct Content {
    pub sha256: Sha256,
    pub id: BlobId,
    pub size: u64,
    /// It has no NUL near its start, and is small enough to be diffed by lines.
    pub is_text: bool,
}

impl Record {
    pub fn path(&self) -> &Path {
        path::from_bytes(&self.name)
    }
}

const FORMAT: &[u8] = b"thimble mark 1\n";

impl Snapshot {
    pub fn get(&self, name: &[u8]) -> Option<&Record> {
        let index = self.records.binary_search_by(|record| (*record.name).cmp(name)).ok()?;
        Some(&self.records[index])
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = FORMAT.to_vec();
        out.put_u64(self.unreadable.len() as u64);
        for directory in &self.unreadable {
            put_name(&mut out, path::as_bytes(directory));
        }
        out.put_u64(self.records.len() as u64);
        for record in &self.records {
            record.encode(&mut out);
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let input = &mut bytes.strip_prefix(FORMAT)?;
        let directory_count = input.try_get_u64().ok()?;
        let mut unreadable = Vec::new();
        for _ in 0..directory_count {
            let name = take_name(input)?;
            unreadable.push(path::from_bytes(name).to_owned());
        }
        let record_count = input.try_get_u64().ok()?;
        let mut records = Vec::new();
        for _ in 0..record_count {
            records.push(Record::decode(input)?);
        }
        Some(Self { records, unreadable })
    }
}

impl Record {
    fn encode(&self, out: &mut Vec<u8>) {
        put_name(out, &self.name);
        out.put_u32(self.mode);
        out.put_u64(self.stamp.inode);
        out.put_u64(self.stamp.size);
        out.put_i64(self.stamp.modified_nanos);
        out.put_i64(self.stamp.changed_nanos);
        out.put_u8(self.stamp_is_reliable.into());
        out.put_u8(self.content.is_some().into());
        if let Some(content) = &self.content {
            out.put_slice(&content.sha256.0);
            out.put_slice(&content.id.0);
            out.put_u64(content.size);
            out.put_u8(content.is_text.into());
        }
    }

    fn decode(input: &mut &[u8]) -> Option<Self> {
        let name: Box<[u8]> = take_name(input)?.into();
        let mode = input.try_get_u32().ok()?;
        let stamp = Stamp {
            inode: input.try_get_u64().ok()?,
            size: input.try_get_u64().ok()?,
            modified_nanos: input.try_get_i64().ok()?,
            changed_nanos: input.try_get_i64().ok()?,
        };
        let stamp_is_reliable = take_flag(input)?;
        let mut content = None;
        if take_flag(input)? {
            content = Some(Content {
                sha256: Sha256(take_array(input)?),
                id: BlobId(take_array(input)?),
                size: input.try_get_u64().ok()?,
                is_text: take_flag(input)?,
            });
        }
        Some(Self { name, mode, stamp, stamp_is_reliable, content })
    }
}

fn put_name(out: &mut Vec<u8>, name: &[u8]) {
    out.put_slice(name);
    out.put_u8(0);
}

fn take_name<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let nul = memchr::memchr(0, input)?;
    input.split_off(..=nul)?.strip_suffix(b"\0")
}

fn take_flag(input: &mut &[u8]) -> Option<bool> {
    input.split_off_first().map(|byte| *byte != 0)
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
