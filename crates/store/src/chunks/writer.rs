//! Stores the chunks and the tree of one archive.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use object_store::{ObjectStoreExt, PutPayload, path::Path};
use thimble_files::chunked::ChunkId;
use thimble_proto::internal::Part;
use tokio::task::JoinSet;

use super::{
    Chunks, Error, PARALLEL_REQUESTS, Place, Reader, Result, STARTED, TREE, Tree, pack, reader::group_by_pack,
};

const PACK_BYTES: usize = 4 << 20;
const MAX_UPLOADS: usize = 2;

/// An archive whose chunks a new one may name without having sent them.
#[derive(Clone)]
pub struct Base {
    pub folder: Path,
    pub tree: Arc<Tree>,
}

/// How much a save relies on what is stored already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    /// It takes its bases' chunks to be there as long as those bases are.
    Quick,
    /// It looks for every chunk, since the store is about to have the only copy.
    Thorough,
}

pub struct Writer {
    chunks: Chunks,
    folder: Path,
    bases: Vec<Base>,
    /// Whether a chunk that some other archive of the tenant has is shared with it, rather than stored again.
    shares: bool,
    /// Of the chunks that have been added, but for those that wait.
    places: HashMap<ChunkId, Place>,
    /// The chunks for the next pack. Its listings come first, so that they can be read without the contents.
    waiting_listings: Vec<(ChunkId, Bytes)>,
    waiting_contents: Vec<(ChunkId, Bytes)>,
    waiting_bytes: usize,
    packs_made: usize,
    uploads: JoinSet<object_store::Result<()>>,
}

pub struct NewPack {
    name: Arc<str>,
    payload: PutPayload,
}

impl NewPack {
    pub fn bytes(&self) -> u64 {
        self.payload.content_length() as u64
    }
}

impl Writer {
    pub fn new(chunks: &Chunks, folder: &Path, bases: Vec<Base>) -> Self {
        Self {
            chunks: chunks.clone(),
            folder: folder.clone(),
            bases,
            shares: true,
            places: HashMap::new(),
            waiting_listings: Vec::new(),
            waiting_contents: Vec::new(),
            waiting_bytes: 0,
            packs_made: 0,
            uploads: JoinSet::new(),
        }
    }

    /// One that relies on nothing that is stored already.
    pub fn from_scratch(chunks: &Chunks, folder: &Path) -> Self {
        Self { shares: false, ..Self::new(chunks, folder, Vec::new()) }
    }

    /// The chunks that need not be added.
    pub fn known(&self) -> impl Iterator<Item = ChunkId> {
        self.bases.iter().flat_map(|base| base.tree.places.keys().copied())
    }

    pub fn add_listing(&mut self, chunk: &[u8]) {
        let waiting = self.admit(chunk);
        self.waiting_listings.extend(waiting);
    }

    pub fn add_content(&mut self, chunk: &[u8]) {
        let waiting = self.admit(chunk);
        self.waiting_contents.extend(waiting);
    }

    /// A chunk is named here, by its hash, and never by its sender.
    fn admit(&mut self, chunk: &[u8]) -> Option<(ChunkId, Bytes)> {
        let id = ChunkId::of(chunk);
        if self.place_of(&id).is_some() || self.waiting().any(|(other, _)| *other == id) {
            return None;
        }
        self.waiting_bytes += chunk.len();
        // A slice would keep its whole message in memory.
        Some((id, Bytes::copy_from_slice(chunk)))
    }

    pub fn has_packs(&self) -> bool {
        self.packs_made > 0
    }

    /// Whether the waiting chunks must be packed before another is added.
    pub fn is_pack_due(&self) -> bool {
        self.waiting_bytes >= PACK_BYTES || self.waiting().count() == pack::MAX_CHUNKS
    }

    /// Packs the waiting chunks. `None` if the tenant has them all.
    pub async fn make_pack(&mut self) -> Option<NewPack> {
        let mut waiting = std::mem::take(&mut self.waiting_listings);
        waiting.append(&mut self.waiting_contents);
        self.waiting_bytes = 0;
        if self.shares {
            self.share(waiting.iter().map(|(id, _)| *id).collect()).await;
            waiting.retain(|(id, _)| !self.places.contains_key(id));
        }
        if waiting.is_empty() {
            return None;
        }
        self.packs_made += 1;
        let name: Arc<str> = format!("{}.{}", self.archive_id(), self.packs_made).into();
        for (id, chunk) in &waiting {
            self.places.insert(*id, Place { pack: name.clone(), size: pack::size_of_chunk(chunk) });
        }
        Some(NewPack { name, payload: pack::encode(waiting) })
    }

    /// Takes over the place of each chunk that the tenant is known to have, if it can be read from there.
    async fn share(&mut self, ids: Vec<ChunkId>) {
        let sighted: HashMap<_, _> = ids.into_iter().filter_map(|id| Some((id, self.chunks.sighting(id)?))).collect();
        let reader = Reader::new(&self.chunks);
        let by_pack = group_by_pack(sighted.iter().map(|(id, place)| (*id, place)));
        let reads: Vec<_> = by_pack.into_iter().map(|(pack, ids)| reader.clone().read_from(pack, ids)).collect();
        let mut reads = stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS);
        while let Some(read) = reads.next().await {
            for (id, _) in read.unwrap_or_default() {
                self.places.extend(sighted.get(&id).map(|place| (id, place.clone())));
            }
        }
    }

    /// Begins to store a pack that is not the last.
    pub async fn upload(&mut self, pack: NewPack) -> Result<()> {
        let client = self.chunks.store.client.clone();
        if self.packs_made == 1 {
            client.put(&self.folder.clone().join(STARTED), PutPayload::new()).await?;
        }
        self.await_uploads(MAX_UPLOADS - 1).await?;
        let path = self.chunks.pack_path(&pack.name);
        self.uploads.spawn(async move { client.put(&path, pack.payload).await.map(drop) });
        Ok(())
    }

    /// Stores the rest. Returns the tree, and how many bytes this call wrote. The archive's manifest is still to come.
    pub async fn finish(&mut self, parts: Vec<Part>, check: Check) -> Result<(Tree, u64)> {
        let last_pack = self.make_pack().await;
        let tree = Tree::new(parts, |id| self.place_of(id))?;
        let encoded = tree.encode()?;
        let bytes = encoded.len() as u64 + last_pack.as_ref().map_or(0, NewPack::bytes);
        let client = &self.chunks.store.client;
        // The tree comes first, so that a sweep that sees the pack also sees what needs it.
        client.put(&self.folder.clone().join(TREE), encoded.into()).await?;
        if let Some(pack) = last_pack {
            client.put(&self.chunks.pack_path(&pack.name), pack.payload).await?;
        }
        self.await_uploads(0).await?;
        self.check_reused(&tree, check).await?;
        self.chunks.remember(&self.places);
        Ok((tree, bytes))
    }

    /// The save's half of the protocol that the module describes.
    async fn check_reused(&self, tree: &Tree, check: Check) -> Result<()> {
        let own_prefix = format!("{}.", self.archive_id());
        let reused: Vec<_> = tree.places.iter().filter(|(_, place)| !place.pack.starts_with(&own_prefix)).collect();
        if reused.is_empty() {
            return Ok(());
        }
        for announcement in self.chunks.announcements().await? {
            if reused.iter().any(|(id, place)| announcement.dooms(id, place)) {
                return Err(Error::Swept);
            }
        }
        let mut are_bases_kept = check == Check::Quick;
        for base in &self.bases {
            are_bases_kept =
                are_bases_kept && self.chunks.store.client.head(&base.folder.clone().join(TREE)).await.is_ok();
        }
        let in_doubt = reused.into_iter().filter(|(id, _)| !are_bases_kept || self.places.contains_key(id));
        Reader::new(&self.chunks).check_present(in_doubt).await
    }

    /// Waits until at most so many are under way.
    pub async fn await_uploads(&mut self, at_most: usize) -> Result<()> {
        while self.uploads.len() > at_most
            && let Some(finished) = self.uploads.join_next().await
        {
            finished.map_err(|source| object_store::Error::JoinError { source })??;
        }
        Ok(())
    }

    fn place_of(&self, id: &ChunkId) -> Option<&Place> {
        self.places.get(id).or_else(|| self.bases.iter().find_map(|base| base.tree.places.get(id)))
    }

    fn waiting(&self) -> impl Iterator<Item = &(ChunkId, Bytes)> {
        self.waiting_listings.iter().chain(&self.waiting_contents)
    }

    fn archive_id(&self) -> &str {
        self.folder.filename().unwrap_or_default()
    }
}
