//! The chunks of a tenant's archives. docs/storage.md has the formats.
//!
//! Chunks are kept in *packs* of a few megabytes. An archive's *tree* names its parts, and the pack of each chunk. A
//! *sweep* deletes the chunks that no tree names, by deleting their pack or by writing it again without them.
//!
//! Any gateway may save or sweep at any time, and the store has no locks. So each side first writes what it intends,
//! and then reads what the other has written:
//!
//! - A save writes its tree, and then checks that no sweep has announced the end of a chunk that it reuses, and that
//!   those chunks are still there. If the check fails, the save starts again and reuses nothing.
//! - A sweep announces what it will delete, and then reads the trees that have appeared since it looked.
//!
//! One of the two must see the other, as long as the store shows a write to every read and listing that follows it.

mod pack;
mod reader;
mod sweep;
#[cfg(test)]
mod tests;
mod tree;
mod writer;

use std::sync::Arc;

use moka::sync::Cache;
use object_store::path::Path;
use thimble_files::chunked::ChunkId;
use thimble_proto::{Reason, Refusal};

pub use self::{
    reader::Reader,
    tree::{Place, Tree},
    writer::{Base, Check, NewPack, Writer},
};
use crate::{Store, unavailable};

/// An archive is a folder, which is whole once it has this. It is written last.
pub const MANIFEST: &str = "manifest.json";
/// What a deleted snapshot's manifest is called while sessions that were opened from it still need its files.
pub const DELETED_MANIFEST: &str = "deleted.json";
/// In the folder of an archive of format 2.
pub const TREE: &str = "tree";
/// An empty object in an archive's folder, by which a sweep knows of a long save before it has a tree.
const STARTED: &str = "started";
/// A tenant's folders of archives.
pub const ARCHIVE_FOLDERS: [&str; 2] = ["sessions", "snapshots"];
pub const PACKS: &str = "packs";
const SWEEPS: &str = "sweeps";

/// About 20 GB of files, in 30 MB.
const REMEMBERED_CHUNKS: u64 = 120_000;
const PARALLEL_REQUESTS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] object_store::Error),
    #[error("The stored files are damaged: {object} {problem}.")]
    Damaged { object: Path, problem: String },
    #[error("A sweep of the store took a chunk that the save was to reuse.")]
    Swept,
    #[error("The sandbox named a chunk that it has not sent, and that its last save does not have.")]
    UnknownChunk,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn damaged(object: &Path, problem: impl Into<String>) -> Self {
        Self::Damaged { object: object.clone(), problem: problem.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(error) => unavailable(error),
            Error::Damaged { .. } | Error::Swept => Reason::StorageUnavailable.because(error.to_string()),
            Error::UnknownChunk => Reason::SandboxFault.because(error.to_string()),
        }
    }
}

/// Where this gateway has lately seen chunks, by tenant and id. It is only a hint: a save reads a chunk before it
/// relies on it, and one that is not here is stored again.
#[derive(Clone)]
pub struct Sightings(Cache<(Arc<str>, ChunkId), Place>);

impl Default for Sightings {
    fn default() -> Self {
        Self(Cache::new(REMEMBERED_CHUNKS))
    }
}

/// One tenant's chunks.
#[derive(Clone)]
pub struct Chunks {
    store: Store,
    tenant: Arc<str>,
    sightings: Sightings,
}

impl Chunks {
    pub fn new(store: &Store, sightings: &Sightings, tenant: &str) -> Self {
        Self { store: store.clone(), tenant: tenant.into(), sightings: sightings.clone() }
    }

    pub async fn read_tree(&self, archive: &Path) -> Result<Tree> {
        let path = archive.clone().join(TREE);
        let stored = self.store.read(&path).await?.ok_or_else(|| Error::damaged(&path, "is missing"))?;
        Tree::decode(&stored, &path)
    }

    /// Lets other sessions' saves share these chunks.
    pub fn remember<'a>(&self, places: impl IntoIterator<Item = (&'a ChunkId, &'a Place)>) {
        for (id, place) in places {
            self.sightings.0.insert((self.tenant.clone(), *id), place.clone());
        }
    }

    fn sighting(&self, id: ChunkId) -> Option<Place> {
        self.sightings.0.get(&(self.tenant.clone(), id))
    }

    fn folder(&self, name: &str) -> Path {
        Store::path(&self.tenant, &[name])
    }

    fn pack_path(&self, pack: &str) -> Path {
        self.folder(PACKS).join(pack)
    }
}

/// The id of the archive whose save wrote a pack.
pub fn archive_of_pack(pack: &Path) -> Option<&str> {
    Some(pack.filename()?.rsplit_once('.')?.0)
}
