//! Turns files into chunks. This is the part of a scan that runs on spare threads.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use bytes::Bytes;
use thimble_proto::{
    Result,
    internal::{Entry, EntryKind},
};

use super::{
    chunk::{self, ChunkId, Digest, MAX_CHUNK_BYTES, Piece},
    listing,
};
use crate::{
    Error,
    archive::permissions::{EnteredDirectories, open_overriding_mode},
    confine::{Dir, Meta},
    path::{self, show},
};

/// The pieces that are stored already, by the digest of their content.
pub(super) type StoredPieces = Arc<HashMap<Digest, ChunkId>>;

/// An entry as the walk saw it. A file's digest and a symbolic link's text are still to be read.
pub(super) struct Seen {
    pub entry: Entry,
    pub meta: Meta,
    pub dir: Arc<Dir>,
    /// Keeps `dir` open to its owner.
    pub _entered: EnteredDirectories,
}

impl Seen {
    pub fn open(&self) -> io::Result<(File, Meta)> {
        let (_, name) = listing::split(&self.entry.path);
        open_overriding_mode(&self.dir, name)
    }
}

pub(super) struct NewPiece {
    pub piece: Piece,
    /// `None` if it is stored already.
    pub chunk: Option<Bytes>,
}

pub(super) fn make_piece(content: &[u8], digest: Digest, stored: &StoredPieces) -> Result<NewPiece> {
    if let Some(&id) = stored.get(&digest) {
        return Ok(NewPiece { piece: Piece { id, digest }, chunk: None });
    }
    let chunk = chunk::compress(content)?;
    Ok(NewPiece { piece: Piece { id: ChunkId::of(&chunk), digest }, chunk: Some(chunk) })
}

/// A run of small entries that has been read.
pub(super) struct Run {
    pub listing: Bytes,
    /// All of its files' content. They are compressed together, as small files barely compress alone.
    pub content: Option<NewPiece>,
    pub unreadable: Vec<Bytes>,
    /// Every entry was still as the walk saw it.
    pub is_as_seen: bool,
}

pub(super) fn read_run(seen: Vec<Seen>, stored: &StoredPieces) -> Result<Run> {
    let expected_bytes: u64 = seen.iter().map(|seen| seen.entry.size).sum();
    let mut content = Vec::with_capacity(expected_bytes.try_into().unwrap_or_default());
    let mut content_hasher = blake3::Hasher::new();
    let mut entries = Vec::with_capacity(seen.len());
    let mut unreadable = Vec::new();
    let mut is_as_seen = true;
    for mut one in seen {
        let start = content.len();
        match read_entry(&mut one, &mut content) {
            Ok(is_unchanged) => is_as_seen &= is_unchanged,
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                return Err(Error::Changed { path: show(path::from_bytes(&one.entry.path)) }.into());
            }
            Err(error) => {
                content.truncate(start);
                is_as_seen = false;
                // What was deleted meanwhile has no content to lose.
                if error.kind() != io::ErrorKind::NotFound {
                    unreadable.push(one.entry.path);
                }
                continue;
            }
        }
        if content.len() > start {
            content_hasher.update(&one.entry.digest);
        }
        entries.push(one.entry);
    }
    let digest = chunk::shorten(content_hasher.finalize());
    let content = if content.is_empty() { None } else { Some(make_piece(&content, digest, stored)?) };
    Ok(Run { listing: listing::encode(&entries)?, content, unreadable, is_as_seen })
}

/// Completes the entry, and appends its content. Returns whether it is still as the walk saw it.
fn read_entry(seen: &mut Seen, content: &mut Vec<u8>) -> io::Result<bool> {
    match seen.entry.kind() {
        EntryKind::File => read_file(seen, content),
        EntryKind::Symlink => {
            let (_, name) = listing::split(&seen.entry.path);
            let target = seen.dir.read_link(name)?;
            seen.entry.target = Bytes::copy_from_slice(path::as_bytes(&target));
            Ok(true)
        }
        EntryKind::Directory | EntryKind::Unspecified => Ok(true),
    }
}

fn read_file(seen: &mut Seen, content: &mut Vec<u8>) -> io::Result<bool> {
    let (file, meta) = seen.open()?;
    let start = content.len();
    let fits = |size: u64| start as u64 + size <= MAX_CHUNK_BYTES as u64;
    let size = if fits(meta.size()) {
        meta.size()
    } else if meta.identity == seen.meta.identity && fits(seen.meta.size()) {
        // It is being written, and this much of it was there a moment ago.
        seen.meta.size()
    } else {
        return Err(io::ErrorKind::FileTooLarge.into());
    };
    file.take(size).read_to_end(content)?;
    let own_content = &content[start..];
    seen.entry.size = own_content.len() as u64;
    seen.entry.mode = meta.mode & 0o777;
    seen.entry.modified_nanos = meta.stamp.modified_nanos;
    seen.entry.digest = Bytes::copy_from_slice(&chunk::digest(own_content));
    Ok(meta.stamp == seen.meta.stamp)
}
