//! Deletes the chunks that no archive names.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectMeta, ObjectStoreExt, path::Path};
use thimble_files::chunked::ChunkId;
use thimble_proto::internal;
use tokio::time::{Instant, sleep};

use super::{
    ARCHIVE_FOLDERS, Chunks, DELETED_MANIFEST, MANIFEST, PACKS, PARALLEL_REQUESTS, Place, Result, SWEEPS, TREE, Tree,
    archive_of_pack, pack, tree,
};

/// A sweep stops deleting after this long, and leaves the rest to the next.
const MAX_DELETING: Duration = Duration::from_mins(10);
/// So an announcement of this age is one that a killed gateway left behind.
const ABANDONED: Duration = Duration::from_hours(2);
const MAX_WAIT: Duration = Duration::from_secs(20);
/// Each holds a pack in memory.
const PARALLEL_PACKS: usize = 4;

/// For each pack, the chunks in it that are needed, with their sizes.
type Needed = HashMap<Arc<str>, HashMap<ChunkId, u32>>;

/// The packs that a sweep is about to delete or shrink, each with the chunks that it will keep.
pub(super) struct Announcement(HashMap<String, HashSet<ChunkId>>);

impl Announcement {
    pub fn dooms(&self, id: &ChunkId, place: &Place) -> bool {
        self.0.get(&*place.pack).is_some_and(|kept| !kept.contains(id))
    }
}

/// What a sweep has learned from the tenant's archives.
#[derive(Default)]
pub(super) struct Marks {
    needed: Needed,
    trees_read: HashSet<Path>,
    /// The ids of the archives that are still being saved.
    unfinished: HashSet<String>,
}

impl Chunks {
    /// A tree that cannot be read stops it, since that tree may need any chunk.
    pub async fn sweep(&self) -> Result<()> {
        self.remove_abandoned_announcements().await?;
        let (marks, wasteful) = self.find_waste().await?;
        self.remove_waste(marks, &wasteful).await
    }

    /// Returns the names of the packs that hold anything that is not needed.
    pub(super) async fn find_waste(&self) -> Result<(Marks, Vec<String>)> {
        // Packs are listed first, so the save of each has shown itself by the time that the archives are.
        let packs = self.store.objects(&self.folder(PACKS)).await?;
        let mut marks = Marks::default();
        if !packs.is_empty() {
            self.mark(&mut marks).await?;
        }
        let is_wasteful = |pack: &&ObjectMeta| {
            let needed = pack.location.filename().and_then(|name| marks.needed.get(name));
            let needed_size = needed.map_or(0, |chunks| pack::size(chunks.values().copied()));
            let is_being_saved = archive_of_pack(&pack.location).is_some_and(|id| marks.unfinished.contains(id));
            (needed.is_none() || pack.size > needed_size) && !is_being_saved
        };
        let wasteful = packs.iter().filter(is_wasteful).filter_map(|pack| pack.location.filename().map(str::to_owned));
        let wasteful = wasteful.collect();
        Ok((marks, wasteful))
    }

    pub(super) async fn remove_waste(&self, mut marks: Marks, wasteful: &[String]) -> Result<()> {
        if wasteful.is_empty() {
            return Ok(());
        }
        let deadline = Instant::now() + MAX_DELETING;
        let announcement = self.announce(&marks, wasteful).await?;
        let outcome = async {
            self.mark(&mut marks).await?;
            let shrinks: Vec<_> = wasteful.iter().map(|name| self.shrink(name, &marks.needed, deadline)).collect();
            // Each runs to its end, so that none is still writing when the announcement goes.
            let outcomes: Vec<_> = stream::iter(shrinks).buffer_unordered(PARALLEL_PACKS).collect().await;
            outcomes.into_iter().collect::<Result<()>>()
        };
        let outcome = outcome.await;
        self.store.delete(&announcement).await?;
        outcome
    }

    /// Adds what the trees that have not been read yet need.
    async fn mark(&self, marks: &mut Marks) -> Result<()> {
        let mut objects = Vec::new();
        for folder in ARCHIVE_FOLDERS {
            objects.extend(self.store.objects(&self.folder(folder)).await?.into_iter().map(|object| object.location));
        }
        let archive_id = |path: &Path| Some(path.parent()?.filename()?.to_owned());
        let is_manifest = |path: &&Path| matches!(path.filename(), Some(MANIFEST | DELETED_MANIFEST));
        let finished: HashSet<_> = objects.iter().filter(is_manifest).filter_map(archive_id).collect();
        marks.unfinished = objects.iter().filter_map(archive_id).filter(|id| !finished.contains(id)).collect();

        objects.retain(|path| path.filename() == Some(TREE) && marks.trees_read.insert(path.clone()));
        let reads = objects.into_iter().map(|path| self.read_tree_if_there(path));
        let mut trees = stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(PARALLEL_REQUESTS / 2);
        while let Some(tree) = trees.try_next().await? {
            for (id, place) in tree.places {
                if marks.needed.entry(place.pack.clone()).or_default().insert(id, place.size).is_none() {
                    self.remember([(&id, &place)]);
                }
            }
        }
        Ok(())
    }

    async fn read_tree_if_there(&self, path: Path) -> Result<Tree> {
        match self.store.read(&path).await? {
            Some(stored) => Tree::decode(&stored, &path),
            None => Ok(Tree::default()),
        }
    }

    pub(super) async fn announce(&self, marks: &Marks, wasteful: &[String]) -> Result<Path> {
        let describe = |name: &String| {
            let mut kept = Vec::new();
            for (id, size) in marks.needed.get(name.as_str()).into_iter().flatten() {
                pack::put_record(&mut kept, *id, *size);
            }
            internal::Pack { name: name.clone(), chunks: kept.into() }
        };
        let message = internal::Tree { parts: Vec::new(), packs: wasteful.iter().map(describe).collect() };
        let path = self.folder(SWEEPS).join(thimble_model::names::random_id());
        self.store.client.put(&path, tree::seal(&message)?.into()).await?;
        Ok(path)
    }

    /// Writes a pack again with only the chunks that are needed, or deletes it if none is.
    async fn shrink(&self, name: &str, needed: &Needed, deadline: Instant) -> Result<()> {
        let path = self.pack_path(name);
        if Instant::now() > deadline {
            return Ok(());
        }
        let Some(needed) = needed.get(name) else { return Ok(self.store.delete(&path).await?) };
        let Some(stored) = self.store.read(&path).await? else { return Ok(()) };
        // A damaged pack is left as it is, for someone to mend.
        let Some(index) = pack::read_index(&stored, stored.len() as u64) else { return Ok(()) };
        let mut kept: Vec<_> = index.iter().filter(|(id, _)| needed.contains_key(id)).collect();
        if kept.len() == index.len() || Instant::now() > deadline {
            return Ok(());
        }
        kept.sort_by_key(|(_, range)| range.start);
        let offset = |offset: u64| usize::try_from(offset).unwrap_or(usize::MAX);
        let chunks = kept.into_iter().map(|(id, range)| (*id, stored.slice(offset(range.start)..offset(range.end))));
        self.store.client.put(&path, pack::encode(chunks.collect())).await?;
        Ok(())
    }

    /// Of the sweeps that are under way.
    pub(super) async fn announcements(&self) -> Result<Vec<Announcement>> {
        let mut announcements = Vec::new();
        for object in self.store.objects(&self.folder(SWEEPS)).await? {
            let Some(stored) = self.store.read(&object.location).await? else { continue };
            let packs = tree::unseal(&stored, &object.location)?.packs.into_iter();
            let kept = packs.map(|listed| (listed.name, pack::records(&listed.chunks).map(|(id, _)| id).collect()));
            announcements.push(Announcement(kept.collect()));
        }
        Ok(announcements)
    }

    async fn remove_abandoned_announcements(&self) -> Result<()> {
        for object in self.store.objects(&self.folder(SWEEPS)).await? {
            if Timestamp::now().as_second() - object.last_modified.timestamp() > ABANDONED.as_secs().cast_signed() {
                self.store.delete(&object.location).await?;
            }
        }
        Ok(())
    }

    /// Waits for the sweeps that are deleting now. One that a killed gateway left behind is waited for only so long.
    pub async fn await_sweeps(&self) -> Result<()> {
        let deadline = Instant::now() + MAX_WAIT;
        for announcement in self.store.objects(&self.folder(SWEEPS)).await? {
            while Instant::now() < deadline && self.store.read(&announcement.location).await?.is_some() {
                sleep(Duration::from_millis(100)).await;
            }
        }
        Ok(())
    }

    /// For a purge. Returns how many there were, once no sweep can write one of them again.
    pub async fn delete_packs(&self) -> Result<u64> {
        let deleted = self.store.delete_all(&self.folder(PACKS)).await?;
        self.await_sweeps().await?;
        Ok(deleted)
    }
}
