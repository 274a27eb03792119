//! Gives a sandbox the files of an archive.

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use thimble_files::chunked::{FILE_ROOTS, RootDifference, chunks_of};
use thimble_proto::{
    Reason, Result,
    internal::{
        Root,
        transfer_reply::{Call, Scanned, Step as Reply},
        transfer_request::{Enter, Purpose, Put, Step},
    },
};
use thimble_runtime::cluster::sandbox::{Claim, Origin};
use thimble_store::chunks::{Base, Check, DELETED_MANIFEST, Reader, Tree, Writer};

use super::{
    Archive, Archives, Sandbox, Unfinished,
    commit::Commit,
    damaged,
    manifest::TARS,
    new_id, of_session,
    room::Room,
    save::file_parts,
    snapshots,
    transfer::{MAX_WORK, Transfer, out_of_turn},
};
use crate::pipeline::ArchiveLink;

/// What a restore does to the files that are there.
pub(super) enum Plan {
    ReplaceAll,
    /// The same, with the daemon's own files too if the archive has them.
    ReplaceAllAndKept,
    Change(Vec<RootDifference>),
}

impl Archives {
    /// Gives a new pod its session's files, unless it has them already.
    pub async fn restore_origin(&self, daemon: ArchiveLink, claim: &Claim, origin: &Origin) -> Result<()> {
        match daemon.is_restored().await {
            Ok(true) => return Ok(()),
            Err(_) => return Err(Reason::SessionNotReady.because("The sandbox does not answer.")),
            Ok(false) => {}
        }
        let tenant = &claim.tenant;
        let (folder, what) = match origin {
            Origin::Snapshot(id) => (snapshots(tenant).join(id.as_str()), format!("snapshot {id}")),
            Origin::Archive(id) => {
                (of_session(tenant, &claim.session_uid).join(id.as_str()), "its last save".to_owned())
            }
        };
        let mut archive = self.read_archive(&folder).await?;
        if archive.is_none() {
            archive = self.read_archive_by(&folder, DELETED_MANIFEST).await?;
        }
        let gone = || {
            let reason =
                if matches!(origin, Origin::Snapshot(_)) { Reason::SnapshotNotFound } else { Reason::SessionFailed };
            reason.because(format!("The session's files, from {what}, are not in the store. Close it to begin afresh."))
        };
        let _slot = self.urgent_slots.wait(tenant).await;
        let restored = self.restore(daemon, tenant, &archive.ok_or_else(gone)?, Purpose::FirstFiles).await?;
        if let Some((transfer, _)) = restored {
            transfer.close().await;
        }
        Ok(())
    }

    /// `call` is what the session's history is to call it.
    pub async fn restore_snapshot(&self, sandbox: &Sandbox, snapshot: &Archive, call: Call) -> Result<()> {
        let _slot = self.urgent_slots.wait(sandbox.tenant()).await;
        let restored = self.restore(sandbox.daemon.clone(), sandbox.tenant(), snapshot, Purpose::Restore).await?;
        if let Some((mut transfer, base)) = restored {
            self.commit_restored(&mut transfer, sandbox, base, call).await;
            transfer.close().await;
        }
        Ok(())
    }

    /// Returns the transfer, unless the files went as tar or were there already.
    async fn restore(
        &self,
        daemon: ArchiveLink,
        tenant: &str,
        archive: &Archive,
        purpose: Purpose,
    ) -> Result<Option<(Transfer, Base)>> {
        let is_first_files = purpose == Purpose::FirstFiles;
        if archive.manifest.is_damaged() {
            return Err(damaged(&archive.folder));
        }
        if archive.manifest.format == TARS {
            return self.restore_tars(daemon, self.stored_tars(archive).await?, is_first_files).await.map(|()| None);
        }
        let base = self.read_base(tenant, &archive.folder).await?;
        let chunks = self.chunks(tenant);
        let reader = Reader::new(&chunks);
        // So that the daemon deletes nothing for an archive that is not whole.
        reader.check_present(base.tree.places.iter()).await?;
        let Some(mut transfer) = Transfer::begin(&daemon, purpose).await? else {
            let tars = super::export::as_tars(&reader, &base.tree);
            return self.restore_tars(daemon, tars, is_first_files).await.map(|()| None);
        };
        if is_first_files && transfer.ready.filled {
            return Ok(None);
        }
        let plan = if is_first_files { Plan::ReplaceAllAndKept } else { Plan::ReplaceAll };
        send_files(&mut transfer, &reader, &base.tree, plan).await?;
        Ok(Some((transfer, base)))
    }

    /// Adds the files that were just restored to the session's history, with no need of a scan. If that fails, the next
    /// checkpoint finds them.
    pub(super) async fn commit_restored(&self, transfer: &mut Transfer, sandbox: &Sandbox, restored: Base, call: Call) {
        let commit = async {
            let began = Timestamp::now();
            let latest = self.latest_archive(&sandbox.session).await?;
            let previous = self.previous(sandbox, latest, transfer.ready.committed).await?;
            let created_at = previous.time_of_next(sandbox, began);
            let folder = sandbox.folder().join(new_id(created_at));
            let mut parts = file_parts(&restored.tree.parts).to_vec();
            parts.extend(previous.tree.iter().flat_map(|base| base.tree.parts_of(Root::Kept)).cloned());
            let bases = previous.bases().into_iter().chain([restored]).collect();
            let mut writer = Writer::new(&self.chunks(sandbox.tenant()), &folder, bases);
            let mut room = Room::new(self, sandbox, &folder);
            let scanned = Scanned { calls: vec![call], ..Scanned::default() };
            let unfinished = Unfinished::new(self, sandbox.tenant(), &folder);
            let commit = Commit { unfinished: &unfinished, began, created_at, parts, scanned, check: Check::Quick };
            let outcome = self.commit(sandbox, &previous, &mut writer, &mut room, commit).await;
            let archive = unfinished.conclude(outcome).await?;
            transfer.send(Step::Commit(archive.id().to_owned())).await
        };
        if let Err(refusal) = Box::pin(commit).await {
            tracing::warn!(pod = sandbox.pod_name, error = refusal.message, "cannot add a restore to the history");
        }
    }
}

pub(super) async fn send_files(transfer: &mut Transfer, reader: &Reader, tree: &Tree, plan: Plan) -> Result<()> {
    let whole = |root| {
        let written = tree.parts_of(root).map(|part| (part.clone(), Vec::new())).collect();
        RootDifference { root, removed: Vec::new(), written }
    };
    let clear = !matches!(plan, Plan::Change(_));
    let roots = match plan {
        Plan::Change(roots) => roots,
        Plan::ReplaceAllAndKept => tree.roots().into_iter().map(whole).collect(),
        Plan::ReplaceAll => FILE_ROOTS.map(whole).into(),
    };
    let ids = roots.iter().flat_map(|root| &root.written).flat_map(|(part, _)| chunks_of(part));
    let wanted = ids.filter_map(|id| Some((id, tree.places.get(&id)?.clone()))).collect();
    // The first megabytes are read and checked before any file is touched, which for a small change is all of it.
    let (first, rest) = reader.read(wanted).into_future().await;
    let mut chunks = futures::stream::iter(first.transpose()?.map(Ok)).chain(rest);
    for RootDifference { root, removed, written } in roots {
        transfer.send(Step::Enter(Enter { root: root.into(), clear })).await?;
        for path in removed {
            transfer.send(Step::Remove(path)).await?;
        }
        for (part, only) in written {
            let piece_count = chunks_of(&part).count() - 1;
            let listing = chunks.try_next().await?.ok_or_else(out_of_turn)?;
            transfer.send(Step::Put(Put { part: Some(part), listing, only })).await?;
            for _ in 0..piece_count {
                transfer.send(Step::Content(chunks.try_next().await?.ok_or_else(out_of_turn)?)).await?;
            }
        }
    }
    transfer.send(Step::Finish(true)).await?;
    match transfer.receive(MAX_WORK).await? {
        Reply::Restored(_) => Ok(()),
        _ => Err(out_of_turn()),
    }
}
