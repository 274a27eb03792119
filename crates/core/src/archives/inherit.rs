//! Gives a session that was made again from a backup the archives that it had under its earlier UID.

use thimble_model::resources::SandboxSession;
use thimble_proto::Result;
use thimble_store::{chunks::MANIFEST, unavailable};

use super::{Archive, Archives, of_session};

impl Archives {
    /// Returns the session's latest archive. It may be repeated, also after it broke off.
    pub async fn inherit(&self, session: &SandboxSession) -> Result<Option<Archive>> {
        let tenant = &session.spec.tenant;
        let own_folder = of_session(tenant, session.id());
        // A copy of a live session's object must not take its files.
        if let Some(earlier_uid) = session.earlier_uid().filter(|uid| self.cluster.session(uid).is_none()) {
            let listed = self.list(&of_session(tenant, earlier_uid)).await.map_err(unavailable)?;
            for stored in listed.iter().filter(|stored| stored.is_whole) {
                let Some(archive) = self.read_archive(&stored.folder).await? else { continue };
                // Nor may a session take those of another thread.
                if archive.manifest.thread == *session.spec.thread {
                    self.move_archive(tenant, &archive, &own_folder.clone().join(stored.id())).await?;
                }
            }
        }
        Ok(self.latest_archive(session).await?.map(|(archive, _)| archive))
    }

    async fn move_archive(&self, tenant: &str, archive: &Archive, to: &object_store::path::Path) -> Result<()> {
        let mut objects = self.store.objects(&archive.folder).await.map_err(unavailable)?;
        objects.sort_by_key(|object| object.location.filename() == Some(MANIFEST));
        for object in objects {
            let name = object.location.filename().unwrap_or_default();
            self.store.copy(&object, &to.clone().join(name)).await.map_err(unavailable)?;
        }
        // A sweep that is under way could find the tree in neither place.
        self.chunks(tenant).await_sweeps().await?;
        self.delete(&archive.folder).await.map_err(unavailable)
    }
}
