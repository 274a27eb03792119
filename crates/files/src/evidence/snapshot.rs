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
    /// From the workspace.
    pub name: Box<[u8]>,
    /// In git's terms.
    pub mode: u32,
    pub stamp: Stamp,
    /// The stamp was old enough when the file was read that any later write must change it.
    pub settled: bool,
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
        self.records.binary_search_by(|record| (*record.name).cmp(name)).ok().map(|index| &self.records[index])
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
        let directories = (0..input.try_get_u64().ok()?).map(|_| Some(path::from_bytes(take_name(input)?).to_owned()));
        let unreadable = directories.collect::<Option<_>>()?;
        let records = (0..input.try_get_u64().ok()?).map(|_| Record::decode(input)).collect::<Option<_>>()?;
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
        out.put_u8(self.settled.into());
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
        let settled = take_flag(input)?;
        let mut content = None;
        if take_flag(input)? {
            content = Some(Content {
                sha256: Sha256(take_array(input)?),
                id: BlobId(take_array(input)?),
                size: input.try_get_u64().ok()?,
                is_text: take_flag(input)?,
            });
        }
        Some(Self { name, mode, stamp, settled, content })
    }
}

fn put_name(out: &mut Vec<u8>, name: &[u8]) {
    out.put_slice(name);
    out.put_u8(0);
}

fn take_name<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    input.split_off(..=memchr::memchr(0, input)?)?.strip_suffix(b"\0")
}

fn take_flag(input: &mut &[u8]) -> Option<bool> {
    input.split_off_first().map(|byte| *byte != 0)
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
