//! Archive format 2: directories as chunks that are compressed, and named by their hashes.
//!
//! - A *chunk* is one zstd frame. Its *id* is the hash of that frame, so checking it takes no decompression.
//! - A *part* is a run of neighbouring entries, or one large file. It has a *listing*, the chunk that describes the
//!   entries, and *pieces*, the chunks that hold their content.
//! - Where a part or a piece ends depends on what it holds, not on what comes before. So an edit changes only the
//!   chunks around it, and two saves share all the others.
//!
//! Nothing here knows where chunks are kept.

mod cache;
mod chunk;
mod compare;
mod directories;
mod export;
mod jobs;
mod listing;
mod reading;
mod restore;
mod scan;
mod summary;

use bytes::Bytes;
use thimble_policy::{HOME, WORKSPACE};
use thimble_proto::{Reason, Refusal, Result, internal::Root, pod::KEPT_DIR};

pub use self::{
    cache::Cache,
    chunk::{ChunkId, MAX_CHUNK_BYTES, PIECE_BYTES, chunks_of, is_well_formed},
    compare::{Difference, RootDifference, compare},
    export::TarWriter,
    jobs::Spawn,
    restore::Restorer,
    scan::{Scan, ScanOptions, Scanner},
};

/// The roots that hold the agent's files.
pub const FILE_ROOTS: [Root; 2] = [Root::Workspace, Root::Home];

/// Some chunks, in the order in which they were asked for.
pub type Chunks<'a> = Box<dyn Iterator<Item = Result<Bytes>> + 'a>;
/// Reads chunks from wherever they are kept.
pub type Fetch<'a> = &'a dyn Fn(Vec<ChunkId>) -> Chunks<'a>;

/// Where a root is in a sandbox.
pub fn directory_of(root: Root) -> Result<&'static str> {
    match root {
        Root::Workspace => Ok(WORKSPACE),
        Root::Home => Ok(HOME),
        Root::Kept => Ok(KEPT_DIR),
        Root::Unspecified => Err(malformed("a part belongs to no directory")),
    }
}

/// For what no scan would have written.
fn malformed(why: &str) -> Refusal {
    Reason::StorageUnavailable.because(format!("The archive is malformed: {why}."))
}

fn next_chunk(chunks: &mut dyn Iterator<Item = Result<Bytes>>) -> Result<Bytes> {
    chunks.next().unwrap_or_else(|| Err(malformed("a chunk is missing")))
}
