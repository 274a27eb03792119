//! The bytes of a pack: a line that names the format, a count, each chunk's id and size, and then the chunks.

use std::{collections::HashMap, ops::Range};

use bytes::{Buf, BufMut, Bytes};
use object_store::PutPayload;
use thimble_files::chunked::ChunkId;

const FORMAT: &[u8] = b"thimble pack 2\n";
const RECORD_BYTES: usize = 36;
/// One request for so many bytes gets the whole index of any pack.
pub const MAX_INDEX_BYTES: usize = 16 << 10;
pub const MAX_CHUNKS: usize = (MAX_INDEX_BYTES - FORMAT.len() - 4) / RECORD_BYTES;

/// Where each chunk lies in its pack.
pub type Index = HashMap<ChunkId, Range<u64>>;

/// Sizes are far below 4 GiB.
fn narrow(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}

pub fn size_of_chunk(chunk: &Bytes) -> u32 {
    narrow(chunk.len())
}

pub fn put_record(out: &mut Vec<u8>, id: ChunkId, size: u32) {
    out.put_slice(&id.0);
    out.put_u32(size);
}

pub fn records(bytes: &[u8]) -> impl Iterator<Item = (ChunkId, u32)> {
    bytes.chunks_exact(RECORD_BYTES).filter_map(|record| {
        let (id, mut size) = record.split_first_chunk()?;
        Some((ChunkId(*id), size.try_get_u32().ok()?))
    })
}

pub fn encode(chunks: Vec<(ChunkId, Bytes)>) -> PutPayload {
    let mut index = FORMAT.to_vec();
    index.put_u32(narrow(chunks.len()));
    for (id, chunk) in &chunks {
        put_record(&mut index, *id, size_of_chunk(chunk));
    }
    std::iter::once(index.into()).chain(chunks.into_iter().map(|(_, chunk)| chunk)).collect()
}

/// The size of a pack that holds chunks of these sizes.
pub fn size(chunk_sizes: impl Iterator<Item = u32>) -> u64 {
    (FORMAT.len() + 4) as u64 + chunk_sizes.map(|size| u64::from(size) + RECORD_BYTES as u64).sum::<u64>()
}

/// Takes the start of a pack. `None` unless that is an index of exactly `pack_size` bytes.
pub fn read_index(start: &[u8], pack_size: u64) -> Option<Index> {
    let mut rest = start.strip_prefix(FORMAT)?;
    let count = usize::try_from(rest.try_get_u32().ok()?).ok()?;
    let listed = rest.get(..count.checked_mul(RECORD_BYTES)?)?;
    let mut end = (FORMAT.len() + 4 + listed.len()) as u64;
    let mut index = Index::new();
    for (id, size) in records(listed) {
        let offset = end;
        end += u64::from(size);
        index.insert(id, offset..end);
    }
    (end == pack_size).then_some(index)
}
