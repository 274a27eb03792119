//! What a daemon remembers between saves, so that it reads only what has changed.
//!
//! It keeps one hash for each part and nothing for each file, so 100,000 files take less than a megabyte.

use std::{
    collections::{HashMap, HashSet},
    time::SystemTime,
};

use thimble_proto::internal::{Entry, EntryKind, Part, Root};

use super::chunk::{ChunkId, Digest, chunks_of, pieces_of, shorten};
use crate::confine::Stamp;

/// Hashes all that `stat` says of a part's entries.
pub(super) struct Fingerprinter {
    facts: Vec<u8>,
    /// The stamp of the file that changed last.
    newest: Option<Stamp>,
}

#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    pub hash: Digest,
    newest: Option<Stamp>,
}

impl Fingerprinter {
    pub fn new(root: Root) -> Self {
        Self { facts: i32::from(root).to_le_bytes().into(), newest: None }
    }

    /// A directory needs no stamp, since its entry is all there is to it.
    pub fn add(&mut self, entry: &Entry, stamp: Option<Stamp>) {
        self.facts.extend(&entry.path);
        self.facts.push(0);
        if entry.kind() == EntryKind::File {
            self.facts.extend(&entry.target);
        }
        self.facts.push(0);
        self.facts.extend(entry.kind.to_le_bytes());
        self.facts.extend(entry.mode.to_le_bytes());
        self.facts.extend(entry.modified_nanos.to_le_bytes());
        let Some(stamp) = stamp.filter(|_| entry.kind() != EntryKind::Directory) else { return };
        self.facts.extend(stamp.inode.to_le_bytes());
        self.facts.extend(stamp.size.to_le_bytes());
        self.facts.extend(stamp.changed_nanos.to_le_bytes());
        if self.newest.is_none_or(|newest| newest.changed_nanos < stamp.changed_nanos) {
            self.newest = Some(stamp);
        }
    }

    pub fn finish(&self) -> Fingerprint {
        Fingerprint { hash: shorten(blake3::hash(&self.facts)), newest: self.newest }
    }
}

impl Fingerprint {
    /// Whether any write from that time on is certain to change it.
    pub fn is_reliable(&self, from: SystemTime) -> bool {
        self.newest.is_none_or(|stamp| stamp.is_reliable(from))
    }
}

/// The parts of the last scan or restore, each with its fingerprint if that can be trusted.
#[derive(Default)]
pub struct Cache(pub(super) Vec<(Option<Digest>, Part)>);

impl Cache {
    /// For a restore that changed only some of the files.
    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The parts that a scan need neither read nor send, by fingerprint.
    pub(super) fn stored_parts(&self, stored: &HashSet<ChunkId>) -> HashMap<Digest, Part> {
        let usable = self.0.iter().filter(|(_, part)| chunks_of(part).all(|id| stored.contains(&id)));
        usable.filter_map(|(fingerprint, part)| Some(((*fingerprint)?, part.clone()))).collect()
    }

    /// The pieces that a scan need not compress, by the digest of their content.
    pub(super) fn stored_pieces(&self, stored: &HashSet<ChunkId>) -> HashMap<Digest, ChunkId> {
        let pieces = self.0.iter().flat_map(|(_, part)| pieces_of(part));
        pieces.filter(|piece| stored.contains(&piece.id)).map(|piece| (piece.digest, piece.id)).collect()
    }
}
