//! Archive format 1: a tar of each directory. It is still written for a daemon that is older than format 2.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, WriteMultipart, path::Path};
use thimble_proto::{
    Refusal, Replies, Result,
    internal::{ArchiveRequest, RestoreRequest, Root},
    transport::CHUNK,
};
use thimble_store::{PART_BYTES, unavailable};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Archive, Archives, Manifest, Sandbox, Unfinished, daemon_failed, damaged,
    manifest::{self, TARS},
    room::{Room, over_quota},
    transfer::{MAX_SILENCE, MAX_WORK, silent},
};
use crate::pipeline::ArchiveLink;

/// A snapshot has the first two.
const ROOTS: [(Root, &str); 3] =
    [(Root::Workspace, "workspace.tar"), (Root::Home, "home.tar"), (Root::Kept, "thimble.tar")];

pub(super) type Tars = Vec<(Root, Replies<Bytes>)>;

impl Archives {
    /// With `must_be_whole` it fails rather than leave out what cannot be read.
    pub async fn save_tars(
        &self,
        sandbox: &Sandbox,
        to: &Path,
        description: &str,
        must_be_whole: bool,
    ) -> Result<Archive> {
        let _slot = self.urgent_slots.wait(sandbox.tenant()).await;
        let unfinished = Unfinished::new(self, sandbox.tenant(), to);
        let save = async {
            let mut manifest =
                Manifest { description: description.into(), ..Manifest::new(TARS, sandbox, Timestamp::now()) };
            // A session's new archive replaces its old one.
            let replaced = sandbox.folder();
            let is_snapshot = !to.prefix_matches(&replaced);
            let mut room = Room::new(self, sandbox, if is_snapshot { to } else { &replaced });
            let roots = if is_snapshot { &ROOTS[..2] } else { &ROOTS[..] };
            for &(root, name) in roots {
                let request = ArchiveRequest { root: root.into(), complete: true, must_be_whole, list_left_out: true };
                let (bytes, left_out) =
                    self.save_root(&sandbox.daemon, request, &to.clone().join(name), &mut room).await?;
                manifest.left_out.extend(left_out);
                manifest.bytes.push(bytes);
            }
            room.confirm(0).await?;
            let archive = unfinished.write_manifest(manifest).await?;
            if !is_snapshot {
                self.check_still_live(sandbox).await?;
            }
            Ok(archive)
        };
        // Boxed, as the callers' futures would otherwise be as large.
        let outcome = Box::pin(save).await;
        unfinished.conclude(outcome).await
    }

    /// Returns the size of the tar, and what it leaves out.
    async fn save_root(
        &self,
        daemon: &ArchiveLink,
        request: ArchiveRequest,
        to: &Path,
        room: &mut Room<'_>,
    ) -> Result<(u64, Vec<String>)> {
        let upload = self.store.start_upload(to).await.map_err(unavailable)?;
        let mut writer = WriteMultipart::new_with_chunk_size(upload, PART_BYTES);
        let copy = async {
            let mut bytes = 0;
            let mut chunks = daemon.archive(request).await.map_err(daemon_failed)?;
            while let Some(chunk) = timeout(MAX_SILENCE, chunks.next()).await.map_err(|_| silent())? {
                let chunk = chunk.map_err(daemon_failed)?;
                if !chunk.left_out.is_empty() {
                    return Ok((bytes, manifest::left_out(&chunk.left_out)));
                }
                // No daemon of ours sends an empty chunk, and a stream of them would never end.
                if chunk.data.is_empty() {
                    return Err(over_quota());
                }
                bytes += chunk.data.len() as u64;
                room.take(chunk.data.len() as u64).await?;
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

    /// All are looked at first, so that a daemon deletes nothing for an archive that is not whole.
    pub(super) async fn stored_tars(&self, archive: &Archive) -> Result<Tars> {
        let mut tars = Vec::new();
        for ((root, name), bytes) in ROOTS.into_iter().zip(archive.manifest.bytes.iter().copied()) {
            let object = self.store.client.head(&archive.folder.clone().join(name)).await.map_err(unavailable)?;
            if object.size != bytes {
                return Err(damaged(&archive.folder));
            }
            tars.push((root, self.store.read_in_ranges(&object).map_err(unavailable).boxed()));
        }
        Ok(tars)
    }

    /// With `once`, a daemon that has had its first files does nothing.
    pub(super) async fn restore_tars(&self, daemon: ArchiveLink, tars: Tars, once: bool) -> Result<()> {
        let last = tars.last().map(|(root, _)| *root);
        let (sender, requests) = mpsc::channel(4);
        let send = async move {
            for (root, mut tar) in tars {
                let piece =
                    |data, done| RestoreRequest { once, root: root.into(), data, done, more: Some(root) != last };
                while let Some(mut part) = tar.try_next().await? {
                    while !part.is_empty() {
                        if sender.send(piece(part.split_to(CHUNK.min(part.len())), false)).await.is_err() {
                            return Ok(());
                        }
                    }
                }
                let _ = sender.send(piece(Bytes::new(), true)).await;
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
        timeout(MAX_WORK, restore).await.map_err(|_| silent())?
    }
}
