//! A sandbox's workspace and home in the store. An *archive* is one copy of them: a snapshot, or a checkpoint.
//!
//! Archives are written in format 2, as chunks that the tenant's other archives share. Format 1, a tar of each
//! directory, is what earlier versions stored, and what the daemons that they started still send.

mod commit;
mod export;
pub mod history;
mod inherit;
mod manifest;
mod restore;
mod room;
mod save;
mod slots;
mod status;
mod stored;
mod sweeps;
mod tars;
mod transfer;
mod undo;
mod unfinished;

use std::sync::Arc;

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use object_store::path::Path;
use thimble_model::{names::Id, resources::SandboxSession};
use thimble_proto::{Reason, Refusal, Result};
use thimble_runtime::cluster::{Cluster, SandboxPod, sandbox::Claim};
use thimble_store::{
    Store,
    chunks::{Base, Chunks, MANIFEST, Sightings},
    trail::Spool,
    unavailable,
};

pub use self::{
    manifest::{DAMAGED, Manifest},
    save::{Occasion, SaveOutcome},
    status::News,
    stored::Stored,
    undo::resume_required,
};
use self::{room::Rooms, slots::Slots, sweeps::Sweeps, unfinished::Unfinished};
use crate::pipeline::ArchiveLink;

const ID_TIME: &str = "%Y%m%d-%H%M%S-%3f";

pub fn snapshots(tenant: &str) -> Path {
    Store::path(tenant, &["snapshots"])
}

pub fn sessions(tenant: &str) -> Path {
    Store::path(tenant, &["sessions"])
}

pub fn of_session(tenant: &str, session_uid: &str) -> Path {
    sessions(tenant).join(session_uid)
}

/// Ids sort by their time.
pub fn new_id(at: Timestamp) -> String {
    format!("{}-{}", at.strftime(ID_TIME), &thimble_model::names::random_id()[..12])
}

pub fn time_of_id(id: &str) -> Option<Timestamp> {
    let time = DateTime::strptime(ID_TIME, id.rsplit_once('-')?.0).ok()?;
    TimeZone::UTC.to_timestamp(time).ok()
}

/// An archive that is whole.
#[derive(Clone)]
pub struct Archive {
    pub folder: Path,
    pub manifest: Manifest,
}

impl Archive {
    pub fn id(&self) -> &str {
        self.folder.filename().unwrap_or_default()
    }
}

/// A session's pod, whose files are to be saved or replaced.
pub struct Sandbox {
    pub session: Arc<SandboxSession>,
    pub pod_name: String,
    pub pod_uid: String,
    pub claim: Claim,
    pub daemon: ArchiveLink,
}

impl Sandbox {
    pub fn new(session: Arc<SandboxSession>, pod: &SandboxPod, daemon: ArchiveLink) -> Self {
        Self {
            session,
            pod_name: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            claim: pod.claim.clone().unwrap_or_default(),
            daemon,
        }
    }

    fn tenant(&self) -> &str {
        &self.session.spec.tenant
    }

    fn folder(&self) -> Path {
        of_session(self.tenant(), self.session.id())
    }
}

pub struct Archives {
    pub cluster: Arc<Cluster>,
    pub store: Store,
    spool: Arc<Spool>,
    sightings: Sightings,
    rooms: Rooms,
    sweeps: Sweeps,
    /// For what a caller or a pod's end waits for. Checkpoints and exports have their own, so that they delay none.
    urgent_slots: Slots,
    checkpoint_slots: Slots,
    export_slots: Slots,
}

impl Archives {
    pub fn new(cluster: Arc<Cluster>, store: Store, spool: Arc<Spool>) -> Self {
        Self {
            cluster,
            store,
            spool,
            sightings: Sightings::default(),
            rooms: Rooms::default(),
            sweeps: Sweeps::default(),
            urgent_slots: Slots::new(16, 6),
            checkpoint_slots: Slots::new(20, 8),
            export_slots: Slots::new(8, 2),
        }
    }

    pub fn chunks(&self, tenant: &str) -> Chunks {
        Chunks::new(&self.store, &self.sightings, tenant)
    }

    /// Frees the chunks of the tenant's deleted archives, in the background.
    pub fn sweep_soon(&self, tenant: &str) {
        self.sweeps.request(tenant, self.chunks(tenant));
    }

    /// `None` if there is no such archive.
    pub async fn read_archive(&self, folder: &Path) -> Result<Option<Archive>> {
        self.read_archive_by(folder, MANIFEST).await
    }

    async fn read_archive_by(&self, folder: &Path, manifest_name: &str) -> Result<Option<Archive>> {
        let json = self.store.read(&folder.clone().join(manifest_name)).await.map_err(unavailable)?;
        Ok(json.map(|json| Archive { folder: folder.clone(), manifest: Manifest::parse(&json) }))
    }

    /// Its manifest may be damaged.
    pub async fn find_snapshot(&self, tenant: &str, id: &str) -> Result<Archive> {
        let missing = || Reason::SnapshotNotFound.because("This tenant has no snapshot with that id.");
        let folder = snapshots(tenant).join(&*id.parse::<Id>().map_err(|_| missing())?);
        self.read_archive(&folder).await?.ok_or_else(missing)
    }

    pub async fn readable_snapshot(&self, tenant: &str, id: &str) -> Result<Archive> {
        let snapshot = self.find_snapshot(tenant, id).await?;
        if snapshot.manifest.is_damaged() { Err(damaged(&snapshot.folder)) } else { Ok(snapshot) }
    }

    /// For an archive of format 2.
    async fn read_base(&self, tenant: &str, folder: &Path) -> thimble_store::chunks::Result<Base> {
        let tree = self.chunks(tenant).read_tree(folder).await?;
        Ok(Base { folder: folder.clone(), tree: tree.into() })
    }
}

fn damaged(archive: &Path) -> Refusal {
    Reason::StorageUnavailable.because(format!("{DAMAGED} It is {archive} in the store."))
}

fn daemon_failed(why: impl std::fmt::Display) -> Refusal {
    Reason::Interrupted.because(format!("The sandbox's files could not be transferred: {why}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_id_tells_its_time_to_the_millisecond() {
        let at = "2027-01-04T16:05:09.042Z".parse().unwrap();
        assert_eq!(super::time_of_id(&super::new_id(at)), Some(at));
        assert_eq!(super::time_of_id("other"), None);
    }
}
