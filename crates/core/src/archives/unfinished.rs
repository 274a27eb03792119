//! Deletes an archive whose saving failed or was called off.

use std::sync::atomic::{AtomicBool, Ordering};

use object_store::{ObjectStoreExt, path::Path};
use thimble_proto::Result;
use thimble_store::{chunks::MANIFEST, unavailable};

use super::{Archive, Archives, Manifest};

pub(super) struct Unfinished<'a> {
    archives: &'a Archives,
    tenant: &'a str,
    pub folder: &'a Path,
    deletes_on_drop: AtomicBool,
}

impl<'a> Unfinished<'a> {
    pub fn new(archives: &'a Archives, tenant: &'a str, folder: &'a Path) -> Self {
        Self { archives, tenant, folder, deletes_on_drop: AtomicBool::new(true) }
    }

    /// Makes the archive whole.
    pub async fn write_manifest(&self, manifest: Manifest) -> Result<Archive> {
        // A save that is called off lets the next one begin, which may find this archive and rely on it.
        self.deletes_on_drop.store(false, Ordering::Relaxed);
        let json = serde_json::to_vec(&manifest).map_err(unavailable)?;
        self.archives.store.client.put(&self.folder.clone().join(MANIFEST), json.into()).await.map_err(unavailable)?;
        Ok(Archive { folder: self.folder.clone(), manifest })
    }

    /// One that failed is deleted before the caller hears of it, so that it takes no room from the next try.
    pub async fn conclude<T, E>(self, outcome: Result<T, E>) -> Result<T, E> {
        if outcome.is_err() && self.archives.store.delete_all(self.folder).await.is_ok_and(|deleted| deleted > 0) {
            self.archives.sweep_soon(self.tenant);
        }
        self.deletes_on_drop.store(false, Ordering::Relaxed);
        outcome
    }
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if !*self.deletes_on_drop.get_mut() {
            return;
        }
        let store = self.archives.store.clone();
        let sweeps = self.archives.sweeps.clone();
        let chunks = self.archives.chunks(self.tenant);
        let tenant = self.tenant.to_owned();
        let folder = self.folder.clone();
        tokio::spawn(async move {
            if store.delete_all(&folder).await.is_ok() {
                sweeps.request(&tenant, chunks);
            }
        });
    }
}
