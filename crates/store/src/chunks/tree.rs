//! What an archive is made of, and its form in the store: a hash, and then a compressed `Tree` message.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::Bytes;
use object_store::path::Path;
use prost::Message;
use thimble_files::chunked::{ChunkId, FILE_ROOTS, chunks_of, is_well_formed};
use thimble_proto::internal::{self, Part, Root};

use super::{Error, Result, pack};

/// Each id stands twice, far apart, and this window lets the second be a reference to the first.
const WINDOW_LOG: u32 = 23;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub pack: Arc<str>,
    pub size: u32,
}

#[derive(Default)]
pub struct Tree {
    pub parts: Vec<Part>,
    /// Of exactly the chunks that the parts name.
    pub places: HashMap<ChunkId, Place>,
}

impl Tree {
    /// Fails if a part names a chunk that has no place.
    pub(super) fn new<'a>(parts: Vec<Part>, place_of: impl Fn(&ChunkId) -> Option<&'a Place>) -> Result<Self> {
        let mut places = HashMap::new();
        for id in parts.iter().flat_map(chunks_of) {
            places.insert(id, place_of(&id).ok_or(Error::UnknownChunk)?.clone());
        }
        Ok(Self { parts, places })
    }

    /// The workspace and home, and then the daemon's own files if it has any.
    pub fn roots(&self) -> Vec<Root> {
        let kept = self.parts_of(Root::Kept).next().map(Part::root);
        FILE_ROOTS.into_iter().chain(kept).collect()
    }

    pub fn parts_of(&self, root: Root) -> impl Iterator<Item = &Part> + Clone {
        self.parts.iter().filter(move |part| part.root() == root)
    }

    /// What its chunks take in the store.
    pub fn bytes(&self) -> u64 {
        self.places.values().map(|place| u64::from(place.size)).sum()
    }

    /// The same for those that another tree does not have.
    pub fn bytes_not_in(&self, other: &Self) -> u64 {
        let own = self.places.iter().filter(|(id, _)| !other.places.contains_key(id));
        own.map(|(_, place)| u64::from(place.size)).sum()
    }

    pub(super) fn encode(&self) -> Result<Bytes> {
        let mut by_pack = BTreeMap::<&str, Vec<u8>>::new();
        for (id, place) in &self.places {
            pack::put_record(by_pack.entry(&place.pack).or_default(), *id, place.size);
        }
        let packs =
            by_pack.into_iter().map(|(name, chunks)| internal::Pack { name: name.into(), chunks: chunks.into() });
        seal(&internal::Tree { parts: self.parts.clone(), packs: packs.collect() })
    }

    pub(super) fn decode(stored: &[u8], path: &Path) -> Result<Self> {
        let internal::Tree { parts, packs } = unseal(stored, path)?;
        let mut places = HashMap::new();
        for listed in packs {
            let name: Arc<str> = listed.name.into();
            places.extend(pack::records(&listed.chunks).map(|(id, size)| (id, Place { pack: name.clone(), size })));
        }
        let is_placed = |part: &Part| is_well_formed(part) && chunks_of(part).all(|id| places.contains_key(&id));
        if !parts.iter().all(is_placed) {
            return Err(Error::damaged(path, "names a chunk that is in no pack"));
        }
        Ok(Self { parts, places })
    }
}

pub(super) fn seal(message: &internal::Tree) -> Result<Bytes> {
    let compress = || {
        let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        compressor.window_log(WINDOW_LOG)?;
        compressor.compress(&message.encode_to_vec())
    };
    let compressed =
        compress().map_err(|error| object_store::Error::Generic { store: "tree", source: error.into() })?;
    Ok([&ChunkId::of(&compressed).0[..], &compressed].concat().into())
}

pub(super) fn unseal(stored: &[u8], path: &Path) -> Result<internal::Tree> {
    let intact = stored.split_first_chunk().filter(|(hash, rest)| ChunkId::of(rest).0 == **hash);
    let (_, compressed) = intact.ok_or_else(|| Error::damaged(path, "does not match its hash"))?;
    let encoded = zstd::decode_all(compressed).ok().map(Bytes::from);
    let message = encoded.and_then(|encoded| internal::Tree::decode(encoded).ok());
    message.ok_or_else(|| Error::damaged(path, "cannot be decoded"))
}
