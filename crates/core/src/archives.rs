//! A sandbox's workspace and home in the store: a tar of each, and a manifest that is written last.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, WriteMultipart, path::Path};
use serde::{Deserialize, Serialize};
use thimble_model::text::{clip, visible};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::{ArchiveRequest, RestoreRequest, Root},
    transport::CHUNK,
};
use thimble_runtime::cluster::{
    Cluster,
    sandbox::{Claim, Origin},
};
use thimble_store::{Store, unavailable};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use crate::{pipeline::ArchiveLink, transfers::Transfers};

pub const MANIFEST: &str = "manifest.json";
/// What a deleted snapshot's manifest is called while sessions that were opened from it still need its files.
pub const DELETED_MANIFEST: &str = "deleted.json";
const FORMAT: u32 = 1;
/// A snapshot has the first two.
const ROOTS: [(Root, &str); 3] =
    [(Root::Workspace, "workspace.tar"), (Root::Home, "home.tar"), (Root::Kept, "thimble.tar")];
const MAX_LEFT_OUT: usize = 3;
const MAX_SILENCE: Duration = Duration::from_mins(2);
/// S3 allows 10,000 parts, so this bounds a tar at 80 GiB.
const PART: usize = 8 << 20;

pub const DAMAGED: &str = "The archive is damaged, or was written by a later version of Thimble.";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format: u32,
    pub thread: String,
    pub description: String,
    pub created_at: Timestamp,
    pub image: String,
    /// The size of each tar.
    pub bytes: Vec<u64>,
    /// The first few paths that could not be read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

pub fn snapshots(tenant: &str) -> Path {
    Store::path(tenant, &["snapshots"])
}

pub fn of_session(tenant: &str, session_uid: &str) -> Path {
    Store::path(tenant, &["sessions", session_uid])
}

/// Sorts by age.
pub fn new_id() -> String {
    format!("{}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S-%3f"), &thimble_model::names::random_id()[..12])
}

fn daemon_failed(why: impl std::fmt::Display) -> Refusal {
    Reason::Interrupted.because(format!("The sandbox's files could not be transferred: {why}"))
}

pub struct Archives {
    pub cluster: Arc<Cluster>,
    pub store: Store,
    pub transfers: Transfers,
}

impl Archives {
    /// With `must_be_whole` it fails rather than leave out what cannot be read.
    pub async fn save_archive(
        &self,
        daemon: &ArchiveLink,
        claim: &Claim,
        to: &Path,
        (thread, description): (&str, &str),
        must_be_whole: bool,
    ) -> Result<Manifest> {
        let mut unfinished = Unfinished(Some((self.store.clone(), to.clone())));
        // Boxed, as the callers' futures would otherwise be as large.
        let outcome = Box::pin(async {
            let mut manifest = Manifest {
                format: FORMAT,
                thread: thread.into(),
                description: description.into(),
                created_at: Timestamp::now(),
                image: claim.image.clone(),
                bytes: Vec::new(),
                left_out: Vec::new(),
            };
            // A session's new archive replaces its old one.
            let replaced = of_session(&claim.tenant, &claim.session_uid);
            let is_snapshot = !to.prefix_matches(&replaced);
            let ignored = if is_snapshot { to } else { &replaced };
            let roots = if is_snapshot { &ROOTS[..2] } else { &ROOTS[..] };
            let _slot = self.transfers.wait_for_slot(&claim.tenant).await;
            let mut room = self.storage_room(&claim.tenant, ignored, 0).await?;
            for &(root, name) in roots {
                let request = ArchiveRequest { root: root.into(), complete: true, must_be_whole, list_left_out: true };
                let (bytes, left_out) = self.save_root(daemon, request, &to.clone().join(name), room).await?;
                manifest.left_out.extend(left_out);
                manifest.bytes.push(bytes);
                room -= bytes;
            }
            // Others may have saved meanwhile.
            let bytes = manifest.bytes.iter().sum();
            if self.storage_room(&claim.tenant, ignored, bytes).await? < bytes {
                return Err(over_quota());
            }
            let json = serde_json::to_vec(&manifest).map_err(unavailable)?;
            self.store.client.put(&to.clone().join(MANIFEST), json.into()).await.map_err(unavailable)?;
            Ok(manifest)
        })
        .await;
        if outcome.is_err() {
            let _ = self.store.delete_all(to).await;
        }
        unfinished.0 = None;
        outcome
    }

    /// Returns the size of the tar, and what it leaves out.
    async fn save_root(
        &self,
        daemon: &ArchiveLink,
        request: ArchiveRequest,
        to: &Path,
        room: u64,
    ) -> Result<(u64, Vec<String>)> {
        let mut writer =
            WriteMultipart::new_with_chunk_size(self.store.start_upload(to).await.map_err(unavailable)?, PART);
        let copy = async {
            let mut bytes = 0;
            let mut chunks = daemon.archive(request).await.map_err(daemon_failed)?;
            let silent = |_| Reason::Interrupted.because("The sandbox stopped sending its files.");
            while let Some(chunk) = timeout(MAX_SILENCE, chunks.next()).await.map_err(silent)? {
                let chunk = chunk.map_err(daemon_failed)?;
                if !chunk.left_out.is_empty() {
                    let paths = chunk.left_out.iter().take(MAX_LEFT_OUT).map(|path| visible(&clip(path, 100)));
                    return Ok((bytes, paths.collect()));
                }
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
            Ok((bytes, Vec::new()))
        };
        match copy.await {
            Ok(saved) => writer.finish().await.map(|_| saved).map_err(unavailable),
            Err(refusal) => {
                let _ = writer.abort().await;
                Err(refusal)
            }
        }
    }

    /// `None` if there is no such archive, and `Some(None)` if its manifest cannot be read.
    pub async fn read_manifest(&self, archive: &Path) -> Result<Option<Option<Manifest>>> {
        self.read_manifest_at(&archive.clone().join(MANIFEST)).await
    }

    async fn read_manifest_at(&self, path: &Path) -> Result<Option<Option<Manifest>>> {
        let json = self.store.read(path).await.map_err(unavailable)?;
        let is_known = |manifest: &Manifest| manifest.format == FORMAT && manifest.bytes.len() >= 2;
        Ok(json.map(|json| serde_json::from_slice(&json).ok().filter(is_known)))
    }

    pub async fn find_snapshot(&self, tenant: &str, id: &str) -> Result<(Path, Option<Manifest>)> {
        let missing = || Reason::SnapshotNotFound.because("This tenant has no snapshot with that id.");
        let path = snapshots(tenant).join(&*id.parse::<thimble_model::names::Id>().map_err(|_| missing())?);
        let manifest = self.read_manifest(&path).await?.ok_or_else(missing)?;
        Ok((path, manifest))
    }

    pub async fn snapshot_manifest(&self, tenant: &str, id: &str) -> Result<(Path, Manifest)> {
        let (path, manifest) = self.find_snapshot(tenant, id).await?;
        Ok((path, manifest.ok_or_else(damaged)?))
    }

    /// Gives a new pod its session's files, unless it has them already.
    pub async fn restore_origin(&self, daemon: ArchiveLink, claim: &Claim, origin: &Origin) -> Result<()> {
        match daemon.is_restored().await {
            Ok(true) => return Ok(()),
            Err(_) => return Err(Reason::SessionNotReady.because("The sandbox does not answer.")),
            Ok(false) => {}
        }
        let (path, what) = match origin {
            Origin::Snapshot(id) => (snapshots(&claim.tenant).join(id.as_str()), format!("snapshot {id}")),
            Origin::Archive(id) => {
                (of_session(&claim.tenant, &claim.session_uid).join(id.as_str()), "its last save".to_owned())
            }
        };
        let mut manifest = self.read_manifest(&path).await?;
        if manifest.is_none() {
            manifest = self.read_manifest_at(&path.clone().join(DELETED_MANIFEST)).await?;
        }
        let gone = || {
            let reason =
                if matches!(origin, Origin::Snapshot(_)) { Reason::SnapshotNotFound } else { Reason::SessionFailed };
            reason.because(format!("The session's files, from {what}, are not in the store. Close it to begin afresh."))
        };
        let manifest = manifest.ok_or_else(gone)?.ok_or_else(damaged)?;
        self.restore_archive(daemon, &claim.tenant, &path, &manifest, true).await
    }

    pub async fn restore_archive(
        &self,
        daemon: ArchiveLink,
        tenant: &str,
        from: &Path,
        manifest: &Manifest,
        once: bool,
    ) -> Result<()> {
        // All are looked at first, so that the daemon deletes nothing for an archive that is not whole.
        let mut tars = Vec::new();
        for ((root, name), bytes) in ROOTS.into_iter().zip(manifest.bytes.iter().copied()) {
            let path = from.clone().join(name);
            if self.store.client.head(&path).await.map_err(unavailable)?.size != bytes {
                return Err(damaged());
            }
            tars.push((root, path, bytes));
        }
        let last = tars.last().map(|(root, ..)| *root);
        let _slot = self.transfers.wait_for_slot(tenant).await;
        let (sender, requests) = mpsc::channel(4);
        let send = async move {
            for (root, path, bytes) in tars {
                // In ranges, since one request for a large object would outlast the store's timeout.
                let ranges = (0..bytes).step_by(PART / 2).map(|start| start..bytes.min(start + PART as u64 / 2));
                let mut parts = stream::iter(ranges).map(|range| self.store.client.get_range(&path, range)).buffered(3);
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
            Ok::<_, Refusal>(())
        };
        let restore = async { daemon.restore(ReceiverStream::new(requests)).await.map_err(daemon_failed) };
        let send = Box::pin(send);
        let mut restore = Box::pin(restore);
        tokio::select! {
            outcome = &mut restore => return outcome,
            sent = send => sent?,
        }
        let unpacked = timeout(MAX_SILENCE * 5, restore).await;
        unpacked.map_err(|_| Reason::Interrupted.because("The sandbox did not finish unpacking."))?
    }
}

fn over_quota() -> Refusal {
    Reason::QuotaExceeded
        .because("The tenant's storage quota has no room for these files. Delete snapshots or close sessions.")
}

fn damaged() -> Refusal {
    Reason::StorageUnavailable.because(DAMAGED)
}

/// Deletes an archive whose saving was called off. One that failed is deleted before the caller hears of it.
struct Unfinished(Option<(Store, Path)>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some((store, path)) = self.0.take() {
            tokio::spawn(async move { store.delete_all(&path).await });
        }
    }
}
