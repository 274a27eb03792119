//! Reads chunks from their packs, and gives out none that does not match its id.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use object_store::GetOptions;
use parking_lot::Mutex;
use thimble_files::chunked::ChunkId;

use super::{
    Chunks, Error, PARALLEL_REQUESTS, Place, Result,
    pack::{self, Index},
};

/// Chunks are fetched in batches of about this size, with a request or two for each pack.
const BATCH_BYTES: u64 = 4 << 20;
const BATCHES_AHEAD: usize = 3;

#[derive(Clone)]
pub struct Reader {
    chunks: Chunks,
    indexes: Arc<Mutex<HashMap<Arc<str>, Arc<Index>>>>,
}

impl Reader {
    pub fn new(chunks: &Chunks) -> Self {
        Self { chunks: chunks.clone(), indexes: Arc::default() }
    }

    /// Fails unless each chunk's pack is there, has its full size, and lists the chunk.
    pub async fn check_present<'a>(&self, wanted: impl Iterator<Item = (&'a ChunkId, &'a Place)>) -> Result<()> {
        let by_pack = group_by_pack(wanted.map(|(id, place)| (*id, place)));
        let checks = by_pack.into_iter().map(|(pack, ids)| {
            let reader = self.clone();
            async move {
                let index = reader.index(&pack).await?;
                ids.iter().try_for_each(|id| reader.range_of(&index, &pack, *id).map(drop))
            }
        });
        let checks: Vec<_> = checks.collect();
        stream::iter(checks).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// The chunks, in this order.
    pub fn read(&self, wanted: Vec<(ChunkId, Place)>) -> BoxStream<'static, Result<Bytes>> {
        let mut batches = Vec::new();
        let mut batch = Vec::new();
        let mut bytes = 0;
        for (id, place) in wanted {
            bytes += u64::from(place.size);
            batch.push((id, place));
            if bytes >= BATCH_BYTES {
                batches.push(std::mem::take(&mut batch));
                bytes = 0;
            }
        }
        batches.push(batch);
        let reader = self.clone();
        let reads = stream::iter(batches).map(move |batch| reader.clone().read_batch(batch)).buffered(BATCHES_AHEAD);
        reads.map_ok(|chunks| stream::iter(chunks).map(Ok)).try_flatten().boxed()
    }

    async fn read_batch(self, batch: Vec<(ChunkId, Place)>) -> Result<Vec<Bytes>> {
        let by_pack = group_by_pack(batch.iter().map(|(id, place)| (*id, place)));
        let reads: Vec<_> = by_pack.into_iter().map(|(pack, ids)| self.clone().read_from(pack, ids)).collect();
        let found: Vec<_> = stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        let found: HashMap<_, _> = found.into_iter().flatten().collect();
        batch.iter().map(|(id, _)| found.get(id).cloned().ok_or(Error::UnknownChunk)).collect()
    }

    pub(super) async fn read_from(self, pack: Arc<str>, ids: HashSet<ChunkId>) -> Result<Vec<(ChunkId, Bytes)>> {
        let ids: Vec<_> = ids.into_iter().collect();
        loop {
            let index = self.index(&pack).await?;
            let outcome = self.read_by(&index, &pack, &ids).await;
            if outcome.is_ok() {
                return outcome;
            }
            // A sweep may have written the pack again, with its chunks in other places.
            self.indexes.lock().remove(&pack);
            if self.index(&pack).await? == index {
                return outcome;
            }
        }
    }

    async fn read_by(&self, index: &Index, pack: &str, ids: &[ChunkId]) -> Result<Vec<(ChunkId, Bytes)>> {
        let path = self.chunks.pack_path(pack);
        let ranges: Vec<_> = ids.iter().map(|id| self.range_of(index, pack, *id)).collect::<Result<_>>()?;
        let read = self.chunks.store.client.get_ranges(&path, &ranges).await?;
        let mut found = Vec::new();
        for (&id, chunk) in ids.iter().zip(read) {
            if ChunkId::of(&chunk) != id {
                return Err(Error::damaged(&path, format!("holds something else in place of chunk {id}")));
            }
            // A bucket's reply may hold much more than the chunk, and a slice would keep all of it in memory.
            found.push((id, if chunk.is_unique() { chunk } else { Bytes::copy_from_slice(&chunk) }));
        }
        Ok(found)
    }

    fn range_of(&self, index: &Index, pack: &str, id: ChunkId) -> Result<std::ops::Range<u64>> {
        let lacking = || Error::damaged(&self.chunks.pack_path(pack), format!("lacks chunk {id}"));
        index.get(&id).cloned().ok_or_else(lacking)
    }

    async fn index(&self, pack: &Arc<str>) -> Result<Arc<Index>> {
        if let Some(index) = self.indexes.lock().get(pack) {
            return Ok(index.clone());
        }
        let path = self.chunks.pack_path(pack);
        let store = &self.chunks.store;
        let options = GetOptions::new().with_range(Some(0..pack::MAX_INDEX_BYTES as u64));
        let (pack_size, start) = if let Ok(found) = store.client.get_opts(&path, options).await {
            (found.meta.size, found.bytes().await?)
        } else {
            // Only a plain read tells a missing or empty pack from a store that fails.
            let whole = store.read(&path).await?.ok_or_else(|| Error::damaged(&path, "is missing"))?;
            (whole.len() as u64, whole)
        };
        let index = pack::read_index(&start, pack_size);
        let index = Arc::new(index.ok_or_else(|| Error::damaged(&path, "is cut short, or is no pack"))?);
        self.indexes.lock().insert(pack.clone(), index.clone());
        Ok(index)
    }
}

pub(super) fn group_by_pack<'a>(
    chunks: impl Iterator<Item = (ChunkId, &'a Place)>,
) -> HashMap<Arc<str>, HashSet<ChunkId>> {
    let mut by_pack = HashMap::<_, HashSet<_>>::new();
    for (id, place) in chunks {
        by_pack.entry(place.pack.clone()).or_default().insert(id);
    }
    by_pack
}
