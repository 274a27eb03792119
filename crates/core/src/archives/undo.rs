//! Returns a sandbox's files to one of its checkpoints, changing only what differs.

use std::collections::HashSet;

use thimble_proto::{
    Reason, Refusal, Result,
    internal::{transfer_reply::Call, transfer_request::Purpose},
    v1,
};
use thimble_store::chunks::Reader;

use super::{
    Archives, Occasion, Sandbox,
    history::{Checkpoint, undo_point},
    restore::{Plan, send_files},
    transfer::Transfer,
};

const MAX_COMMANDS: usize = 1000;

pub fn resume_required() -> Refusal {
    Reason::ResumeRequired.because(
        "This sandbox was started by an earlier version of Thimble, which keeps no history. Suspend the session; it has \
         one from its next call on.",
    )
}

impl Archives {
    /// An empty `to` stands for the last undo point before the latest change. `call_id` is that of its audit record.
    pub async fn undo(&self, sandbox: &Sandbox, to: &str, call_id: &str) -> Result<v1::UndoResponse> {
        let tenant = sandbox.tenant();
        let _slot = self.urgent_slots.wait(tenant).await;
        let mut transfer = Transfer::begin(&sandbox.daemon, Purpose::Undo).await?.ok_or_else(resume_required)?;
        if transfer.ready.busy {
            return Err(Reason::CommandRunning.because(
                "Nothing was undone, because a command or file call is under way. Wait for it, or cancel it.",
            ));
        }
        let outcome = Box::pin(self.undo_through(&mut transfer, sandbox, to, call_id)).await;
        transfer.close().await;
        outcome
    }

    async fn undo_through(
        &self,
        transfer: &mut Transfer,
        sandbox: &Sandbox,
        to: &str,
        call_id: &str,
    ) -> Result<v1::UndoResponse> {
        let tenant = sandbox.tenant();
        // Half of an earlier restore is not worth keeping, and cannot be built on.
        let is_torn = transfer.ready.torn;
        let current = if is_torn { None } else { self.save_through(transfer, sandbox, Occasion::Whole).await? };
        let history = self.read_history(&sandbox.session).await?;
        let place = choose(&history, to, is_torn)?;
        let target = &history[place].archive;
        let base = self.read_base(tenant, &target.folder).await?;

        let mut difference = None;
        if let Some(current) = &current {
            let now = self.read_base(tenant, &current.folder).await?;
            difference = match self.compare(tenant, now.tree, base.tree.clone()).await {
                Err(refusal) if refusal.reason == Reason::TooLarge => None,
                outcome => Some(outcome?),
            };
        }
        let (plan, changes) = match difference {
            Some(difference) => (Plan::Change(difference.roots), Some(difference.changes)),
            None => (Plan::ReplaceAll, None),
        };
        let reader = Reader::new(&self.chunks(tenant));
        reader.check_present(base.tree.places.iter()).await?;
        send_files(transfer, &reader, &base.tree, plan).await?;
        let call = Call { id: call_id.to_owned(), description: format!("undo --to {}", target.id()) };
        self.commit_restored(transfer, sandbox, base, call).await;
        Ok(v1::UndoResponse {
            checkpoint: target.id().to_owned(),
            previous: current.map(|current| current.id().to_owned()).unwrap_or_default(),
            changes,
            ..taken_back(&history[place + 1..])
        })
    }
}

/// The place in the history of the checkpoint to return to.
fn choose(history: &[Checkpoint], to: &str, is_torn: bool) -> Result<usize> {
    if to.is_empty() {
        let latest_point = || history.iter().rposition(|checkpoint| !checkpoint.is_overlapped);
        let place = if is_torn { latest_point() } else { undo_point(history) };
        return place.ok_or_else(|| {
            Reason::NoUndoPoint.because("There is nothing to undo: the history has no point before a change of files.")
        });
    }
    let missing = || Reason::CheckpointNotFound.because("to: the session's history has no checkpoint with that id.");
    let place = history.iter().position(|checkpoint| checkpoint.archive.id() == to).ok_or_else(missing)?;
    if history[place].is_overlapped {
        return Err(Reason::NoUndoPoint
            .because("to: a command was running during that checkpoint, so it is no undo point. Choose another."));
    }
    Ok(place)
}

/// A reply that has only the commands of these checkpoints.
fn taken_back(checkpoints: &[Checkpoint]) -> v1::UndoResponse {
    // A command stands in each checkpoint that it overlapped.
    let mut seen = HashSet::new();
    let all = checkpoints.iter().flat_map(|checkpoint| &checkpoint.archive.manifest.commands);
    let mut commands: Vec<_> = all.filter(|command| seen.insert(&command.id)).cloned().map(Into::into).collect();
    let excess = commands.len().saturating_sub(MAX_COMMANDS);
    commands.drain(..excess);
    let lacks_some =
        |checkpoint: &Checkpoint| checkpoint.follows_gap || checkpoint.archive.manifest.earlier_commands > 0;
    let commands_incomplete = excess > 0 || checkpoints.iter().any(lacks_some);
    v1::UndoResponse { commands, commands_incomplete, ..v1::UndoResponse::default() }
}
