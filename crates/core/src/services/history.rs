//! Lists and erases a session's checkpoints, and returns its files to one of them.

use std::{sync::Arc, time::Duration};

use thimble_audit::Record;
use thimble_model::{names::random_id, resources::SandboxSession};
use thimble_proto::{Reason, Result, v1};
use thimble_store::trail::Spool;
use tokio::time::timeout;

use super::{page, snapshots::replace_files, wire_time};
use crate::{
    archives::{
        Archives,
        history::{Checkpoint, Pruning},
        resume_required,
    },
    auth::{Admission, Caller},
    brakes::Brakes,
    catalog::Catalog,
    checkpoints::{Checkpoints, Taken},
    fields::at_most,
    pipeline::Pipeline,
};

const PAGE: usize = 200;
/// A listing waits so long for a checkpoint of the files as they are, and then goes without it.
const MAX_LISTING_WAIT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct History {
    pub(crate) admission: Arc<Admission>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) archives: Arc<Archives>,
    pub(crate) checkpoints: Arc<Checkpoints>,
}

impl History {
    pub async fn list_history(
        &self,
        caller: Caller,
        request: v1::ListHistoryRequest,
    ) -> Result<v1::ListHistoryResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let session = self.catalog.find_live_session(&member, &request.thread)?;
        self.check_keeps_history(&session)?;
        let _slot = self.brakes.occupy_watch(&member)?;
        if request.page_token.is_empty()
            && let Ok(Taken::Unsupported) = timeout(MAX_LISTING_WAIT, self.checkpoints.take_now(session.id())).await
        {
            return Err(resume_required());
        }
        let history = self.archives.read_history(&session).await?;
        let by_id = history.into_iter().map(|checkpoint| (checkpoint.archive.id().to_owned(), checkpoint));
        let (checkpoints, next_page_token) = page(by_id, &request.page_token, PAGE, describe);
        Ok(v1::ListHistoryResponse { checkpoints, next_page_token })
    }

    pub async fn undo(&self, caller: Caller, request: v1::UndoRequest) -> Result<v1::UndoResponse> {
        at_most("to", request.to.len(), 64, "bytes")?;
        let call = self.pipeline.enter_as_backend(caller, &request)?;
        self.check_keeps_history(call.session())?;
        let call_id = random_id();
        let record = Record { call: call_id.clone(), ..Record::lifecycle(call.session(), "undo", &request.to) };
        let archives = self.archives.clone();
        let undo = move |sandbox| async move { archives.undo(&sandbox, &request.to, &call_id).await };
        replace_files(call.permit_archiving(record).await?, undo).await
    }

    pub async fn erase_history(
        &self,
        caller: Caller,
        request: v1::EraseHistoryRequest,
    ) -> Result<v1::EraseHistoryResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let session = self.catalog.find_live_session(&member, &request.thread)?;
        let _slot = self.brakes.occupy_watch(&member)?;
        self.spool.record(member.attribute(Record::lifecycle(&session, "history erased", ""))).await?;
        // The checkpoint that stays must not hold a file that has just been deleted.
        let pruning = match self.checkpoints.take_now(session.id()).await {
            Taken::Done | Taken::NoPod => Pruning::All,
            Taken::Unsupported => return Err(resume_required()),
            Taken::Failed(_) if session.state().durable == Some(true) => Pruning::AllThatIsACopy,
            Taken::Failed(refusal) => {
                let message = format!("Nothing was erased, since the files as they are could not be saved. {refusal}");
                return Err(Reason::StorageUnavailable.because(message));
            }
        };
        let checkpoints = self.archives.prune(&session, pruning).await?;
        self.archives.chunks(&member.tenant).sweep().await?;
        Ok(v1::EraseHistoryResponse { checkpoints })
    }

    fn check_keeps_history(&self, session: &SandboxSession) -> Result<()> {
        if self.archives.keeps_history(session) {
            return Ok(());
        }
        Err(Reason::NoUndoPoint
            .because("The session has no history, since its template sets workspace.history to false."))
    }
}

fn describe(checkpoint: Checkpoint) -> v1::Checkpoint {
    let id = checkpoint.archive.id().to_owned();
    let manifest = checkpoint.archive.manifest;
    v1::Checkpoint {
        id,
        created_at: Some(wire_time(manifest.created_at)),
        commands: manifest.commands.into_iter().map(Into::into).collect(),
        earlier_commands: manifest.earlier_commands,
        changes: manifest.changes.map(Into::into),
        overlapped: checkpoint.is_overlapped,
        follows_gap: checkpoint.follows_gap,
    }
}
