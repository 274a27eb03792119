//! Chunks, and how a part names them.

use std::fmt;

use bytes::Bytes;
use thimble_proto::{Reason, Result, internal::Part};

use super::{directory_of, malformed};

/// The most that a chunk holds, compressed or not.
pub const MAX_CHUNK_BYTES: usize = 2 << 20;
/// Compressing takes most of a first save's time, so this is zstd's fastest ordinary level.
const LEVEL: i32 = 1;
const ID_BYTES: usize = 32;
const DIGEST_BYTES: usize = 16;
pub const PIECE_BYTES: usize = ID_BYTES + DIGEST_BYTES;

/// The BLAKE3 hash of a chunk as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChunkId(pub [u8; ID_BYTES]);

impl ChunkId {
    pub fn of(chunk: &[u8]) -> Self {
        Self(blake3::hash(chunk).into())
    }

    /// The ids that these bytes hold end to end.
    pub fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self)
    }
}

impl fmt::Display for ChunkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// A short hash of content that is not compressed. A sandbox works it out, so it serves only that sandbox's own saves.
pub(super) type Digest = [u8; DIGEST_BYTES];

pub(super) fn digest(content: &[u8]) -> Digest {
    shorten(blake3::hash(content))
}

pub(super) fn shorten(hash: blake3::Hash) -> Digest {
    hash.as_bytes().first_chunk().copied().unwrap_or_default()
}

#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub id: ChunkId,
    pub digest: Digest,
}

impl Piece {
    pub fn append_to(&self, pieces: &mut Vec<u8>) {
        pieces.extend(self.id.0);
        pieces.extend(self.digest);
    }
}

pub(super) fn pieces_of(part: &Part) -> impl Iterator<Item = Piece> {
    part.pieces.chunks_exact(PIECE_BYTES).filter_map(|piece| {
        let (id, digest) = piece.split_first_chunk()?;
        Some(Piece { id: ChunkId(*id), digest: digest.try_into().ok()? })
    })
}

/// Its listing, and then its pieces.
pub fn chunks_of(part: &Part) -> impl Iterator<Item = ChunkId> {
    ChunkId::all_in(&part.listing).chain(pieces_of(part).map(|piece| piece.id))
}

pub fn is_well_formed(part: &Part) -> bool {
    directory_of(part.root()).is_ok() && part.listing.len() == ID_BYTES && part.pieces.len().is_multiple_of(PIECE_BYTES)
}

pub(super) fn compress(content: &[u8]) -> Result<Bytes> {
    let compressed = zstd::bulk::compress(content, LEVEL);
    compressed.map(Bytes::from).map_err(|error| Reason::SandboxFault.because(format!("Cannot compress: {error}.")))
}

/// How large a chunk's content is, as its header says.
pub(super) fn content_size(chunk: &[u8]) -> Result<usize> {
    let stated = zstd::zstd_safe::get_frame_content_size(chunk).ok().flatten();
    let size = stated.and_then(|size| usize::try_from(size).ok()).filter(|&size| size <= MAX_CHUNK_BYTES);
    size.ok_or_else(|| malformed("a chunk does not state a possible size"))
}

pub(super) fn decompress(chunk: &[u8]) -> Result<Bytes> {
    let content = zstd::bulk::decompress(chunk, content_size(chunk)?);
    content.map(Bytes::from).map_err(|_| malformed("a chunk cannot be decompressed"))
}
