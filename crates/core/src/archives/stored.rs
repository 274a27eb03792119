//! What a listing of the store shows of archives, without reading any.

use std::collections::BTreeMap;

use jiff::Timestamp;
use object_store::path::Path;
use thimble_store::chunks::{DELETED_MANIFEST, MANIFEST, TREE};

use super::Archives;

/// An empty object in the folder of a checkpoint that a command overlapped. Thinning needs that from a listing alone.
pub(super) const OVERLAPPED: &str = "overlapped";

#[derive(Clone, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each stands for an object of its own")]
pub struct Stored {
    pub folder: Path,
    pub written_at: Timestamp,
    pub is_whole: bool,
    /// It is a snapshot that is kept only for its forks.
    pub is_deleted: bool,
    /// It is of format 2.
    pub has_tree: bool,
    pub is_overlapped: bool,
}

impl Stored {
    pub fn id(&self) -> &str {
        self.folder.filename().unwrap_or_default()
    }
}

impl Archives {
    /// The archives at or below a folder. Those of one session come together, oldest first.
    pub async fn list(&self, prefix: &Path) -> thimble_store::Result<Vec<Stored>> {
        let mut archives = BTreeMap::<Path, Stored>::new();
        for object in self.store.objects(prefix).await? {
            let folder = object.location.parent().unwrap_or_default();
            let found = archives.entry(folder.clone()).or_insert_with(|| Stored { folder, ..Stored::default() });
            let written_at = Timestamp::from_millisecond(object.last_modified.timestamp_millis());
            found.written_at = found.written_at.max(written_at.unwrap_or_default());
            match object.location.filename() {
                Some(MANIFEST) => found.is_whole = true,
                Some(DELETED_MANIFEST) => found.is_deleted = true,
                Some(TREE) => found.has_tree = true,
                Some(OVERLAPPED) => found.is_overlapped = true,
                _ => {}
            }
        }
        Ok(archives.into_values().collect())
    }

    /// The manifest goes first, so that no one finds an archive that looks whole and is not.
    pub async fn delete(&self, archive: &Path) -> thimble_store::Result<()> {
        self.store.delete(&archive.clone().join(MANIFEST)).await?;
        self.store.delete_all(archive).await.map(drop)
    }
}
