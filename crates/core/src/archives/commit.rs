//! Makes a new checkpoint whole, and says in it and in the audit trail how it differs from the one before.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use object_store::{ObjectStoreExt, PutPayload, path::Path};
use thimble_audit::{Record, redact};
use thimble_files::chunked::{self, ChunkId, Difference};
use thimble_model::{resources::SandboxSession, text::clip};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::{Part, transfer_reply::Scanned},
};
use thimble_runtime::cluster::sandbox::Origin;
use thimble_store::{
    chunks::{self, Base, Check, Reader, Tree, Writer},
    unavailable,
};
use tokio::runtime::Handle;

use super::{
    Archive, Archives, Manifest, Sandbox, Unfinished,
    manifest::{self, CHUNKS, Changes, Command},
    new_id,
    room::Room,
    save::{Failure, file_parts},
    snapshots,
    stored::OVERLAPPED,
    time_of_id,
};

const MAX_COMMANDS: usize = 100;
const MAX_COMMAND_BYTES: usize = 200;

/// What a new checkpoint follows.
#[derive(Default)]
pub(super) struct Previous {
    /// The session's latest archive.
    pub archive: Option<Archive>,
    pub is_overlapped: bool,
    /// That archive's tree or, if there is none, that of the files that the session began with. `None` if it is not known.
    pub tree: Option<Base>,
}

impl Previous {
    /// A sandbox can name only these chunks without sending them, and learns of no others.
    pub fn bases(&self) -> Vec<Base> {
        self.tree.iter().filter(|base| !base.tree.parts.is_empty()).cloned().collect()
    }

    /// Checkpoints sort by their time, and another gateway's clock may be ahead of this one's.
    pub fn time_of_next(&self, sandbox: &Sandbox, now: Timestamp) -> Timestamp {
        let latest = self.archive.as_ref().and_then(|archive| time_of_id(archive.id()));
        now.max(latest.unwrap_or_else(|| sandbox.session.created_at()) + Duration::from_millis(1))
    }

    /// What deleting the session's latest archive frees, at most, once another has this tree.
    pub fn replaced_bytes(&self, next: &Tree) -> u64 {
        match (&self.archive, &self.tree) {
            (Some(_), Some(base)) => base.tree.bytes_not_in(next),
            (Some(archive), None) => archive.manifest.bytes.iter().sum(),
            (None, _) => 0,
        }
    }
}

pub(super) struct Commit<'a> {
    pub unfinished: &'a Unfinished<'a>,
    /// The calls that had ended by then have no change that this checkpoint lacks.
    pub began: Timestamp,
    pub created_at: Timestamp,
    pub parts: Vec<Part>,
    pub scanned: Scanned,
    pub check: Check,
}

impl Archives {
    /// With whether a command overlapped it.
    pub(super) async fn latest_archive(&self, session: &SandboxSession) -> Result<Option<(Archive, bool)>> {
        let Some(latest) = self.list_history(session).await?.pop() else { return Ok(None) };
        Ok(self.read_archive(&latest.folder).await?.map(|archive| (archive, latest.is_overlapped)))
    }

    pub(super) async fn previous(
        &self,
        sandbox: &Sandbox,
        latest: Option<(Archive, bool)>,
        has_daemon_committed: bool,
    ) -> Result<Previous> {
        let tenant = sandbox.tenant();
        if let Some((archive, is_overlapped)) = latest {
            let is_chunked = archive.manifest.format == CHUNKS;
            let tree = if is_chunked { self.base_if_intact(tenant, &archive.folder).await? } else { None };
            return Ok(Previous { archive: Some(archive), is_overlapped, tree });
        }
        // The history of files on a volume claim may have been dropped whole.
        let may_have_had_history = sandbox.claim.durable && sandbox.claim.notice.is_some();
        let tree = match &sandbox.claim.origin {
            _ if may_have_had_history || sandbox.claim.durable && has_daemon_committed => None,
            None => Some(Base { folder: Path::default(), tree: Arc::default() }),
            Some(Origin::Snapshot(id)) => self.base_if_intact(tenant, &snapshots(tenant).join(id.as_str())).await?,
            Some(Origin::Archive(_)) => None,
        };
        Ok(Previous { tree, ..Previous::default() })
    }

    /// A save goes on without a base that is damaged or of format 1.
    async fn base_if_intact(&self, tenant: &str, folder: &Path) -> Result<Option<Base>> {
        match self.read_base(tenant, folder).await {
            Err(chunks::Error::Damaged { .. }) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    pub(super) async fn commit(
        &self,
        sandbox: &Sandbox,
        previous: &Previous,
        writer: &mut Writer,
        room: &mut Room<'_>,
        commit: Commit<'_>,
    ) -> Result<Archive, Failure> {
        let Commit { unfinished, began, created_at, parts, scanned, check } = commit;
        room.make_room_on_volume().await?;
        let (tree, bytes) = writer.finish(parts, check).await?;
        room.replaced_bytes = previous.replaced_bytes(&tree);
        room.confirm(bytes).await?;

        let tree = Arc::new(tree);
        let mut parent = previous.archive.as_ref().map(|archive| archive.id().to_owned());
        let mut changes = None;
        if let Some(base) = &previous.tree {
            // The files are saved even if what changed cannot be told.
            let difference = self.compare(sandbox.tenant(), base.tree.clone(), tree.clone()).await;
            changes = difference.ok().map(|difference| Changes::from(difference.changes));
            let differs_from_start = parent.is_none() && file_parts(&base.tree.parts) != file_parts(&tree.parts);
            if differs_from_start && self.keeps_history(&sandbox.session) {
                parent = self.store_start(sandbox, previous, base).await.ok();
            }
        }
        if scanned.overlapped {
            self.store
                .client
                .put(&unfinished.folder.clone().join(OVERLAPPED), PutPayload::new())
                .await
                .map_err(unavailable)?;
        }
        let unlisted = scanned.calls.len().saturating_sub(MAX_COMMANDS);
        let commands = scanned.calls[unlisted..].iter().map(|call| Command {
            id: clip(&call.id, 64),
            // Redacted before it is cut, or the cut could leave half a token that no longer looks like one.
            command: clip(&redact::command(&clip(&call.description, 4096)), MAX_COMMAND_BYTES),
        });
        let manifest = Manifest {
            bytes: vec![tree.bytes()],
            left_out: manifest::left_out(&scanned.left_out),
            parent,
            commands: commands.collect(),
            earlier_commands: scanned.earlier_calls.saturating_add(unlisted as u64),
            changes,
            ..Manifest::new(CHUNKS, sandbox, created_at)
        };
        let archive = unfinished.write_manifest(manifest).await?;
        self.check_still_live(sandbox).await?;
        self.record_checkpoint(sandbox, began, Some(&archive));
        Ok(archive)
    }

    /// Stores the files that the session began with as its first checkpoint, and returns that one's id.
    async fn store_start(&self, sandbox: &Sandbox, previous: &Previous, base: &Base) -> Result<String> {
        let created_at = sandbox.session.created_at();
        let folder = sandbox.folder().join(new_id(created_at));
        let unfinished = Unfinished::new(self, sandbox.tenant(), &folder);
        let store = async {
            let mut writer = Writer::new(&self.chunks(sandbox.tenant()), &folder, previous.bases());
            let (tree, _) = writer.finish(base.tree.parts.clone(), Check::Quick).await?;
            let manifest = Manifest {
                bytes: vec![tree.bytes()],
                changes: Some(Changes::default()),
                ..Manifest::new(CHUNKS, sandbox, created_at)
            };
            unfinished.write_manifest(manifest).await
        };
        let outcome = Box::pin(store).await;
        Ok(unfinished.conclude(outcome).await?.id().to_owned())
    }

    /// If the session ended during a save, its archives were deleted before this one was there.
    pub(super) async fn check_still_live(&self, sandbox: &Sandbox) -> Result<()> {
        if self.cluster.session(sandbox.session.id()).is_some_and(|now| self.cluster.is_live(&now)) {
            return Ok(());
        }
        self.store.delete_all(&sandbox.folder()).await.map_err(unavailable)?;
        self.sweep_soon(sandbox.tenant());
        Err(Reason::SessionNotFound.because("The session ended while its files were being saved."))
    }

    /// `None` stands for a scan that found no change.
    pub(super) fn record_checkpoint(&self, sandbox: &Sandbox, began: Timestamp, archive: Option<&Archive>) {
        let unchanged = Changes::default();
        let changes = archive.map_or(Some(&unchanged), |archive| archive.manifest.changes.as_ref());
        let record = Record {
            time: chrono::DateTime::from_timestamp_micros(began.as_microsecond()).unwrap_or_default(),
            pod: sandbox.pod_name.clone(),
            changed_files: changes.iter().flat_map(|changes| &changes.paths).map(|(path, _)| path.clone()).collect(),
            changes_complete: changes.is_some() && archive.is_none_or(|archive| archive.manifest.left_out.is_empty()),
            ..Record::lifecycle(&sandbox.session, "checkpoint", archive.map_or("No file changed.", Archive::id))
        };
        self.spool.note(record);
    }

    pub(super) async fn compare(&self, tenant: &str, old: Arc<Tree>, new: Arc<Tree>) -> Result<Difference> {
        let reader = Reader::new(&self.chunks(tenant));
        let compare =
            move || chunked::compare(&old.parts, &new.parts, &|ids| read_blocking(&reader, &[&new, &old], ids));
        tokio::task::spawn_blocking(compare).await.map_err(|error| Reason::Interrupted.because(error.to_string()))?
    }
}

/// Reads chunks of these trees, on a thread that may block.
pub(super) fn read_blocking(reader: &Reader, trees: &[&Tree], ids: Vec<ChunkId>) -> chunked::Chunks<'static> {
    let placed = |id| Some((id, trees.iter().find_map(|tree| tree.places.get(&id))?.clone()));
    let Some(wanted) = ids.into_iter().map(placed).collect() else {
        return Box::new(std::iter::once(Err(chunks::Error::UnknownChunk.into())));
    };
    let mut chunks = reader.read(wanted);
    Box::new(std::iter::from_fn(move || Some(Handle::current().block_on(chunks.next())?.map_err(Refusal::from))))
}
