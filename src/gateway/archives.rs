//! A sandbox's workspace and home in the store: a tar of each, and a manifest that is written last.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, WriteMultipart, path::Path};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use thimble_proto::{
    Reason,
    internal::{ArchiveRequest, Empty, RestoreRequest, Root},
    transport::CHUNK,
};
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{Gateway, pipeline::Daemon};
use crate::{
    cluster::sandbox::{Claim, Origin},
    resources::Quantity,
    store::{Store, unavailable},
    text::{clip, visible},
};

pub const MANIFEST: &str = "manifest.json";
const FORMAT: u32 = 1;
/// A snapshot has the first two.
const ROOTS: [(Root, &str); 3] =
    [(Root::Workspace, "workspace.tar"), (Root::Home, "home.tar"), (Root::Kept, "thimble.tar")];
const SILENCE: Duration = Duration::from_mins(2);
/// S3 allows 10,000 parts, so this bounds a tar at 80 GiB.
const PART: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format: u32,
    pub thread: String,
    pub description: String,
    pub created_at: Timestamp,
    pub image: String,
    /// The size of each tar.
    pub bytes: Vec<u64>,
}

/// Each transfer holds some tens of MiB, so only so many run at once, and no tenant may have them all.
pub struct Transfers {
    all: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Default for Transfers {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(16)), by_tenant: Mutex::default() }
    }
}

impl Transfers {
    async fn turn(&self, tenant: &str) -> impl Send + use<> {
        let own = {
            let mut by_tenant = self.by_tenant.lock();
            by_tenant.retain(|_, places| Arc::strong_count(places) > 1);
            by_tenant.entry(tenant.to_owned()).or_insert_with(|| Arc::new(Semaphore::new(6))).clone()
        };
        (own.acquire_owned().await, self.all.clone().acquire_owned().await)
    }
}

pub fn snapshots(tenant: &str) -> Path {
    Store::path(tenant, &["snapshots"])
}

pub fn of_session(tenant: &str, session_uid: &str) -> Path {
    Store::path(tenant, &["sessions", session_uid])
}

/// Sorts by age.
pub fn new_id() -> String {
    format!("{}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S-%3f"), &crate::names::random_id()[..12])
}

fn daemon_failed(status: &tonic::Status) -> tonic::Status {
    Reason::Interrupted
        .because(format!("The sandbox's files could not be transferred: {}", visible(&clip(status.message(), 500))))
}

impl Gateway {
    /// `complete` lets the daemon change modes so as to read everything.
    pub(super) async fn save_archive(
        &self,
        daemon: &Daemon,
        claim: &Claim,
        to: &Path,
        (thread, description): (&str, &str),
        complete: bool,
    ) -> tonic::Result<Manifest> {
        // Boxed, as the callers' futures would otherwise be as large.
        let outcome = Box::pin(async {
            let mut manifest = Manifest {
                format: FORMAT,
                thread: thread.into(),
                description: description.into(),
                created_at: Timestamp::now(),
                image: claim.image.clone(),
                bytes: Vec::new(),
            };
            // A session's new archive replaces its old one.
            let replaced = of_session(&claim.tenant, &claim.session_uid);
            let (ignored, roots) =
                if to.prefix_matches(&replaced) { (&replaced, &ROOTS[..]) } else { (to, &ROOTS[..2]) };
            let _turn = self.transfers.turn(&claim.tenant).await;
            let mut room = self.storage_room(&claim.tenant, ignored).await?;
            for &(root, name) in roots {
                let bytes = self
                    .save_root(daemon, ArchiveRequest { root: root.into(), complete }, &to.clone().join(name), room)
                    .await?;
                manifest.bytes.push(bytes);
                room -= bytes;
            }
            // Others may have saved meanwhile.
            if self.storage_room(&claim.tenant, ignored).await? < manifest.bytes.iter().sum() {
                return Err(over_quota());
            }
            let json = serde_json::to_vec(&manifest).map_err(unavailable)?;
            self.store.0.put(&to.clone().join(MANIFEST), json.into()).await.map_err(unavailable)?;
            Ok(manifest)
        })
        .await;
        if outcome.is_err() {
            let _ = self.store.delete_all(to).await;
        }
        outcome
    }

    async fn save_root(&self, daemon: &Daemon, request: ArchiveRequest, to: &Path, room: u64) -> tonic::Result<u64> {
        let mut writer =
            WriteMultipart::new_with_chunk_size(self.store.0.put_multipart(to).await.map_err(unavailable)?, PART);
        let copy = async {
            let (mut bytes, mut chunks) = (
                0,
                daemon
                    .clone()
                    .processes()
                    .archive(request)
                    .await
                    .map_err(|status| daemon_failed(&status))?
                    .into_inner(),
            );
            let silent = |_| Reason::Interrupted.because("The sandbox stopped sending its files.");
            while let Some(chunk) =
                timeout(SILENCE, chunks.message()).await.map_err(silent)?.map_err(|status| daemon_failed(&status))?
            {
                bytes += chunk.data.len() as u64;
                // No daemon of ours sends an empty chunk, and a stream of them would never end.
                if bytes > room || chunk.data.is_empty() {
                    return Err(over_quota());
                }
                if !self.store.has_room() {
                    return Err(Reason::StorageUnavailable
                        .because("The store's volume is nearly full. Delete snapshots, or enlarge it."));
                }
                writer.wait_for_capacity(2).await.map_err(unavailable)?;
                writer.put(chunk.data);
            }
            Ok(bytes)
        };
        match copy.await {
            Ok(bytes) => writer.finish().await.map(|_| bytes).map_err(unavailable),
            Err(status) => {
                let _ = writer.abort().await;
                Err(status)
            }
        }
    }

    /// How many more bytes the tenant may store, not counting what lies under `ignored`.
    async fn storage_room(&self, tenant: &str, ignored: &Path) -> tonic::Result<u64> {
        let account = self.cluster.tenant(tenant)?;
        let used_by = async |tenant: &str| {
            let mut sum = 0;
            for folder in [snapshots(tenant), Store::path(tenant, &["sessions"])] {
                let objects = self.store.objects(&folder).await.map_err(unavailable)?;
                sum += objects
                    .iter()
                    .filter(|object| !object.location.prefix_matches(ignored))
                    .map(|object| object.size)
                    .sum::<u64>();
            }
            Ok::<_, tonic::Status>(sum)
        };
        let mut room = account.quota().storage.map_or(u64::MAX, Quantity::whole).saturating_sub(used_by(tenant).await?);
        if let Some(total) = account.spec.total_quota.storage {
            let mut left = total.whole();
            for id in self.store.folders(&Store::tenants()).await.map_err(unavailable)? {
                if self.cluster.tenant(&id).is_ok_and(|other| other.metadata.name == account.metadata.name) {
                    left = left.saturating_sub(used_by(&id).await?);
                }
            }
            room = room.min(left);
        }
        Ok(room)
    }

    pub(super) async fn manifest(&self, archive: &Path) -> tonic::Result<Option<Manifest>> {
        let Some(json) = self.store.read(&archive.clone().join(MANIFEST)).await.map_err(unavailable)? else {
            return Ok(None);
        };
        let manifest = serde_json::from_slice(&json)
            .ok()
            .filter(|manifest: &Manifest| manifest.format == FORMAT && manifest.bytes.len() >= 2);
        manifest.map(Some).ok_or_else(|| {
            Reason::StorageUnavailable.because("The archive is damaged, or was written by a later version of Thimble.")
        })
    }

    pub(super) async fn snapshot_manifest(&self, tenant: &str, id: &str) -> tonic::Result<(Path, Manifest)> {
        let missing = || Reason::SnapshotNotFound.because("This tenant has no snapshot with that id.");
        let path = snapshots(tenant).join(&*id.parse::<crate::names::Id>().map_err(|_| missing())?);
        let manifest = self.manifest(&path).await?.ok_or_else(missing)?;
        Ok((path, manifest))
    }

    /// Gives a new pod its session's files, unless it has them already.
    pub(super) async fn restore_origin(&self, daemon: Daemon, claim: &Claim, origin: &Origin) -> tonic::Result<()> {
        match daemon.clone().processes().status(Empty {}).await {
            Ok(status) if status.get_ref().restored => return Ok(()),
            Err(_) => return Err(Reason::SessionNotReady.because("The sandbox does not answer.")),
            Ok(_) => {}
        }
        let (path, manifest) = match origin {
            Origin::Snapshot(id) => self.snapshot_manifest(&claim.tenant, id).await?,
            Origin::Archive(id) => {
                let path = of_session(&claim.tenant, &claim.session_uid).join(id.as_str());
                let gone = || {
                    Reason::SessionFailed
                        .because("The session's saved files are not in the store. Close the session to begin afresh.")
                };
                let manifest = self.manifest(&path).await?.ok_or_else(gone)?;
                (path, manifest)
            }
        };
        self.restore_archive(daemon, &claim.tenant, &path, &manifest, true).await
    }

    pub(super) async fn restore_archive(
        &self,
        daemon: Daemon,
        tenant: &str,
        from: &Path,
        manifest: &Manifest,
        once: bool,
    ) -> tonic::Result<()> {
        // All are looked at first, so that the daemon deletes nothing for an archive that is not whole.
        let mut tars = Vec::new();
        for ((root, name), bytes) in ROOTS.into_iter().zip(manifest.bytes.iter().copied()) {
            let path = from.clone().join(name);
            if self.store.0.head(&path).await.map_err(unavailable)?.size != bytes {
                return Err(Reason::StorageUnavailable.because("The archive is damaged."));
            }
            tars.push((root, path, bytes));
        }
        let (last, _turn) = (tars.last().map(|(root, ..)| *root), self.transfers.turn(tenant).await);
        let (sender, requests) = mpsc::channel(4);
        let send = async move {
            for (root, path, bytes) in tars {
                // In ranges, since one request for a large object would outlast the store's timeout.
                let ranges = (0..bytes).step_by(PART / 2).map(|start| start..bytes.min(start + PART as u64 / 2));
                let mut parts = stream::iter(ranges).map(|range| self.store.0.get_range(&path, range)).buffered(3);
                let piece =
                    |data, done| RestoreRequest { once, root: root.into(), data, done, more: Some(root) != last };
                while let Some(mut part) = parts.try_next().await.map_err(unavailable)? {
                    while !part.is_empty() {
                        if sender.send(piece(part.split_to(CHUNK.min(part.len())), false)).await.is_err() {
                            return Ok(());
                        }
                    }
                }
                let _ = sender.send(piece(bytes::Bytes::new(), true)).await;
            }
            Ok(())
        };
        let restore = async {
            daemon
                .processes()
                .restore(ReceiverStream::new(requests))
                .await
                .map(drop)
                .map_err(|status| daemon_failed(&status))
        };
        let (mut send, mut restore) = (Box::pin(send), Box::pin(restore));
        tokio::select! {
            outcome = &mut restore => outcome,
            outcome = &mut send => match outcome {
                Ok(()) => timeout(SILENCE * 5, restore).await.map_err(|_| Reason::Interrupted.because("The sandbox did not finish unpacking."))?,
                failed => failed,
            },
        }
    }
}

fn over_quota() -> tonic::Status {
    Reason::QuotaExceeded
        .because("The tenant's storage quota has no room for these files. Delete snapshots or close sessions.")
}
