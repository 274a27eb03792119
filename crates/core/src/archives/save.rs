//! Adds a sandbox's files to its session's history, storing only the chunks that are new.

use std::time::Duration;

use jiff::Timestamp;
use object_store::path::Path;
use thimble_files::{
    chunked::{MAX_CHUNK_BYTES, PIECE_BYTES, is_well_formed},
    limits::TRANSFER_BYTES,
};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::{
        Part, Root,
        transfer_reply::{Found, Scanned, Step as Reply},
        transfer_request::{Purpose, Scan, Step},
    },
};
use thimble_store::chunks::{self, Check, Reader, Tree, Writer};
use tokio::time::timeout;

use super::{
    Archive, Archives, Manifest, News, Sandbox, Unfinished,
    commit::{Commit, Previous},
    manifest::{self, CHUNKS},
    new_id,
    room::Room,
    snapshots,
    transfer::{MAX_SILENCE, Transfer, out_of_turn},
};

/// Far less than the age at which an unfinished archive counts as abandoned.
const MAX_SAVING: Duration = Duration::from_mins(30);
/// About 100 GB of files. The gateway holds some 150 bytes for each.
const MAX_CHUNKS: usize = 500_000;
const IDS_OF_MESSAGE: usize = 8192;

/// Why the files are saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// A command or file call has ended. Unless it is overdue, this gives way to one that is under way.
    AfterWork { is_overdue: bool },
    /// The operator's interval has passed, or a caller asks for the history.
    Routine,
    /// For a snapshot or an undo, which must leave nothing out.
    Whole,
    /// The pod is about to go. One that could stay keeps what cannot be saved, and from others most is better than none.
    Last { must_be_whole: bool },
}

impl Occasion {
    fn must_be_whole(self) -> bool {
        matches!(self, Self::Whole | Self::Last { must_be_whole: true })
    }

    /// Whether the store may soon have the only copy.
    fn is_relied_on(self) -> bool {
        matches!(self, Self::Whole | Self::Last { .. })
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly every one is the large variant")]
pub enum SaveOutcome {
    /// The archive that has the files as they are. `None` if they are still those that the session began with.
    Current(Option<Archive>),
    Busy,
    /// The daemon is older than format 2.
    Unsupported,
}

/// Why an attempt to save came to nothing.
pub(super) enum Failure {
    /// Chunks that it meant to reuse are gone, or about to go.
    Reuse(Refusal),
    Other(Refusal),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Other(refusal)
    }
}

impl From<chunks::Error> for Failure {
    fn from(error: chunks::Error) -> Self {
        match error {
            chunks::Error::Swept | chunks::Error::Damaged { .. } => Self::Reuse(error.into()),
            chunks::Error::Store(_) | chunks::Error::UnknownChunk => Self::Other(error.into()),
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let (Failure::Reuse(refusal) | Failure::Other(refusal)) = failure;
        refusal
    }
}

impl Archives {
    pub async fn save(&self, sandbox: &Sandbox, occasion: Occasion) -> Result<SaveOutcome> {
        let slots = if occasion.is_relied_on() { &self.urgent_slots } else { &self.checkpoint_slots };
        let _slot = slots.wait(sandbox.tenant()).await;
        let Some(mut transfer) = Transfer::begin(&sandbox.daemon, Purpose::Save).await? else {
            return Ok(SaveOutcome::Unsupported);
        };
        if transfer.ready.busy && occasion == (Occasion::AfterWork { is_overdue: false }) {
            return Ok(SaveOutcome::Busy);
        }
        let current = self.save_through(&mut transfer, sandbox, occasion).await?;
        transfer.close().await;
        Ok(SaveOutcome::Current(current))
    }

    /// A snapshot is a checkpoint's tree, without the daemon's own files, in a folder that outlives the session.
    pub async fn take_snapshot(&self, sandbox: &Sandbox, id: &str, description: &str) -> Result<Archive> {
        let tenant = sandbox.tenant();
        let folder = snapshots(tenant).join(id);
        let slot = self.urgent_slots.wait(tenant).await;
        let Some(mut transfer) = Transfer::begin(&sandbox.daemon, Purpose::Save).await? else {
            drop(slot);
            return self.save_tars(sandbox, &folder, description, true).await;
        };
        let checkpoint = self.save_through(&mut transfer, sandbox, Occasion::Whole).await?.ok_or_else(out_of_turn)?;
        // Until the status names it, the checkpoint before cannot be dropped to make room.
        News::saved(&sandbox.pod_uid, Some(&checkpoint)).record(&self.cluster, sandbox.session.id()).await;
        let base = self.read_base(tenant, &checkpoint.folder).await?;
        let unfinished = Unfinished::new(self, tenant, &folder);
        let copy = async {
            let mut room = Room::new(self, sandbox, &folder);
            room.make_room_on_volume().await?;
            let parts = file_parts(&base.tree.parts).to_vec();
            let (tree, bytes) =
                Writer::new(&self.chunks(tenant), &folder, vec![base]).finish(parts, Check::Quick).await?;
            room.confirm(bytes).await?;
            let manifest = Manifest {
                description: description.into(),
                bytes: vec![tree.bytes()],
                ..Manifest::new(CHUNKS, sandbox, Timestamp::now())
            };
            unfinished.write_manifest(manifest).await
        };
        let outcome = Box::pin(copy).await;
        let snapshot = unfinished.conclude(outcome).await?;
        transfer.close().await;
        Ok(snapshot)
    }

    pub(super) async fn save_through(
        &self,
        transfer: &mut Transfer,
        sandbox: &Sandbox,
        occasion: Occasion,
    ) -> Result<Option<Archive>> {
        let began = Timestamp::now();
        let latest = self.latest_archive(&sandbox.session).await?;
        let latest_id = latest.as_ref().map_or("", |(archive, _)| archive.id());
        if !occasion.is_relied_on() && transfer.ready.settled_on.as_deref() == Some(latest_id) {
            if matches!(occasion, Occasion::AfterWork { .. }) {
                self.record_checkpoint(sandbox, began, None);
            }
            return Ok(latest.map(|(archive, _)| archive));
        }
        let previous = self.previous(sandbox, latest, transfer.ready.committed).await?;
        let attempts = async {
            match self.attempt(transfer, sandbox, occasion, &previous, true).await {
                Err(Failure::Reuse(refusal)) => {
                    tracing::warn!(pod = sandbox.pod_name, cause = refusal.message, "saving all files again");
                    self.attempt(transfer, sandbox, occasion, &previous, false).await
                }
                outcome => outcome,
            }
        };
        let too_slow = |_| Reason::Interrupted.because("The sandbox took too long to send its files.");
        let current = timeout(MAX_SAVING, Box::pin(attempts)).await.map_err(too_slow)??;
        transfer.send(Step::Commit(current.as_ref().map_or("", Archive::id).to_owned())).await?;
        Ok(current)
    }

    async fn attempt(
        &self,
        transfer: &mut Transfer,
        sandbox: &Sandbox,
        occasion: Occasion,
        previous: &Previous,
        reuses: bool,
    ) -> Result<Option<Archive>, Failure> {
        let began = Timestamp::now();
        let created_at = previous.time_of_next(sandbox, began);
        let folder = sandbox.folder().join(new_id(created_at));
        let chunks = self.chunks(sandbox.tenant());
        let mut writer = if reuses {
            Writer::new(&chunks, &folder, previous.bases())
        } else {
            Writer::from_scratch(&chunks, &folder)
        };
        let mut room = previous.room(self, sandbox, &folder, occasion);
        let unfinished = Unfinished::new(self, sandbox.tenant(), &folder);
        let outcome = async {
            let (parts, scanned) = scan(transfer, occasion, &mut writer, &mut room).await?;
            // What has been uploaded is kept, or each later save would upload it again.
            if reuses && !writer.has_packs() && previous.has_these_files(&parts, &scanned, occasion) {
                if let Some(base) = previous.tree.as_ref().filter(|_| occasion.is_relied_on()) {
                    Reader::new(&chunks).check_present(base.tree.places.iter()).await?;
                }
                if matches!(occasion, Occasion::AfterWork { .. }) || !scanned.calls.is_empty() {
                    self.record_checkpoint(sandbox, began, None);
                }
                return Ok(previous.archive.clone());
            }
            let check = if occasion.is_relied_on() { Check::Thorough } else { Check::Quick };
            let commit = Commit { unfinished: &unfinished, began, created_at, parts, scanned, check };
            self.commit(sandbox, previous, &mut writer, &mut room, commit).await.map(Some)
        };
        let outcome = Box::pin(outcome).await;
        // No pack may arrive after its archive has been deleted and swept.
        while writer.await_uploads(0).await.is_err() {}
        unfinished.conclude(outcome).await
    }
}

impl Previous {
    /// Whether a new checkpoint would add nothing.
    fn has_these_files(&self, parts: &[Part], scanned: &Scanned, occasion: Occasion) -> bool {
        let Some(base) = &self.tree else { return false };
        // Every call with a request id changes the daemon's own files, which alone is not worth a checkpoint.
        let counts_kept = scanned.marked || matches!(occasion, Occasion::Last { .. });
        let is_same =
            if counts_kept { base.tree.parts == parts } else { file_parts(&base.tree.parts) == file_parts(parts) };
        let left_out = self.archive.as_ref().map_or(&[][..], |archive| &archive.manifest.left_out);
        let becomes_undo_point = self.is_overlapped && !scanned.overlapped;
        let needs_own_archive = self.archive.is_none() && occasion.is_relied_on();
        is_same && left_out == manifest::left_out(&scanned.left_out) && !becomes_undo_point && !needs_own_archive
    }

    fn room<'a>(&self, archives: &'a Archives, sandbox: &'a Sandbox, folder: &Path, occasion: Occasion) -> Room<'a> {
        let mut room = Room::new(archives, sandbox, folder);
        room.is_optional = sandbox.claim.durable && occasion != Occasion::Whole;
        room.replaced_bytes = self.replaced_bytes(&Tree::default());
        room
    }
}

/// The parts of the workspace and home, which come before those of the daemon's own files.
pub(super) fn file_parts(parts: &[Part]) -> &[Part] {
    &parts[..parts.iter().take_while(|part| part.root() != Root::Kept).count()]
}

/// Has the daemon scan its files, and stores the chunks that it sends.
async fn scan(
    transfer: &mut Transfer,
    occasion: Occasion,
    writer: &mut Writer,
    room: &mut Room<'_>,
) -> Result<(Vec<Part>, Scanned), Failure> {
    let known: Vec<_> = writer.known().map(|id| id.0).collect();
    for ids in known.chunks(IDS_OF_MESSAGE) {
        transfer.send(Step::Known(ids.concat().into())).await?;
    }
    transfer.send(Step::Scan(Scan { must_be_whole: occasion.must_be_whole() })).await?;
    let mut intake = Intake::default();
    loop {
        let found = match transfer.receive(MAX_SILENCE).await? {
            Reply::Found(found) => found,
            Reply::Scanned(scanned) => return Ok((intake.parts, scanned)),
            Reply::Ready(_) | Reply::Restored(_) => return Err(out_of_turn().into()),
        };
        intake.add(&found)?;
        for chunk in &found.listings {
            writer.add_listing(chunk);
            upload_if_due(writer, room).await?;
        }
        for chunk in &found.contents {
            writer.add_content(chunk);
            upload_if_due(writer, room).await?;
        }
    }
}

async fn upload_if_due(writer: &mut Writer, room: &mut Room<'_>) -> Result<(), Failure> {
    if writer.is_pack_due()
        && let Some(pack) = writer.make_pack().await
    {
        room.take(pack.bytes()).await?;
        writer.upload(pack).await?;
    }
    Ok(())
}

/// Gathers the parts that a daemon sends, and bounds all that it sends.
#[derive(Default)]
struct Intake {
    parts: Vec<Part>,
    /// Of the part that is not complete yet.
    pieces: Vec<u8>,
    messages_and_chunks: usize,
    named_chunks: usize,
    bytes: u64,
}

impl Intake {
    fn add(&mut self, found: &Found) -> Result<()> {
        self.messages_and_chunks += 1;
        for chunk in found.listings.iter().chain(&found.contents) {
            self.messages_and_chunks += 1;
            self.bytes += chunk.len() as u64;
            if chunk.len() > MAX_CHUNK_BYTES {
                return Err(out_of_turn());
            }
        }
        for sent in &found.parts {
            self.named_chunks += 1 + sent.pieces.len().div_ceil(PIECE_BYTES);
            self.pieces.extend(&sent.pieces);
            if sent.listing.is_empty() {
                continue;
            }
            // Slices would keep their whole messages in memory.
            let listing = sent.listing.to_vec().into();
            let part = Part { root: sent.root, listing, pieces: std::mem::take(&mut self.pieces).into() };
            if !is_well_formed(&part) || self.parts.last().is_some_and(|last| last.root > part.root) {
                return Err(out_of_turn());
            }
            self.parts.push(part);
        }
        if self.named_chunks > MAX_CHUNKS || self.messages_and_chunks > 2 * MAX_CHUNKS || self.bytes > TRANSFER_BYTES {
            return Err(Reason::TooLarge.because(format!("The sandbox's files take more than {MAX_CHUNKS} chunks.")));
        }
        Ok(())
    }
}
