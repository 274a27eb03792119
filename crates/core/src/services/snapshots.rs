//! Takes, lists, restores, exports and deletes snapshots.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use thimble_audit::{Kind, Record};
use thimble_model::names::random_id;
use thimble_proto::{Reason, Refusal, Replies, Result, internal::transfer_reply::Call, v1};
use thimble_store::{trail::Spool, unavailable};

use super::wire_time;
use crate::{
    archives::{self, Archive, Archives, Sandbox},
    auth::{Admission, Caller},
    fields::at_most,
    janitor,
    pipeline::{Archiving, Permit, Pipeline},
};

const PAGE: usize = 200;

#[derive(Clone)]
pub struct Snapshots {
    pub(crate) admission: Arc<Admission>,
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) archives: Arc<Archives>,
}

impl Snapshots {
    pub async fn take_snapshot(&self, caller: Caller, request: v1::TakeSnapshotRequest) -> Result<v1::Snapshot> {
        at_most("description", request.description.len(), 1024, "bytes")?;
        let call = self.pipeline.enter_as_backend(caller, &request)?;
        let id = archives::new_id(Timestamp::now());
        let record = Record::lifecycle(call.session(), "snapshot", &id);
        let permit = call.permit_archiving(record).await?;
        let receipt = permit.receipt();
        let sandbox = permit.connect().await?;
        let saved = Box::pin(self.archives.take_snapshot(&sandbox, &id, &request.description)).await;
        Ok(describe(saved.inspect_err(|refusal| receipt.record_failure(refusal))?))
    }

    pub async fn list_snapshots(
        &self,
        caller: Caller,
        request: v1::ListSnapshotsRequest,
    ) -> Result<v1::ListSnapshotsResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let folder = archives::snapshots(&member.tenant);
        let mut ids = self.archives.store.folders(&folder).await.map_err(unavailable)?;
        ids.retain(|id| *id > request.page_token);
        let read = async |id: String| {
            Ok::<_, Refusal>(self.archives.read_archive(&folder.clone().join(id.as_str())).await?.map(describe))
        };
        let is_wanted = |snapshot: &v1::Snapshot| request.thread.is_empty() || snapshot.thread == request.thread;
        let wanted = stream::iter(ids)
            .map(read)
            .buffered(16)
            .try_filter_map(|snapshot| std::future::ready(Ok(snapshot.filter(is_wanted))));
        let snapshots: Vec<_> = wanted.take(PAGE).boxed().try_collect().await?;
        let next_page_token = snapshots.get(PAGE - 1).map(|last| last.id.clone()).unwrap_or_default();
        Ok(v1::ListSnapshotsResponse { snapshots, next_page_token })
    }

    pub async fn restore_snapshot(
        &self,
        caller: Caller,
        request: v1::RestoreSnapshotRequest,
    ) -> Result<v1::RestoreSnapshotResponse> {
        let call = self.pipeline.enter_as_backend(caller, &request)?;
        let snapshot = self.archives.readable_snapshot(&call.member().tenant, &request.id).await?;
        let in_history = Call { id: random_id(), description: format!("snapshot restore {}", request.id) };
        let record =
            Record { call: in_history.id.clone(), ..Record::lifecycle(call.session(), "restore", &request.id) };
        let archives = self.archives.clone();
        let restore = move |sandbox| async move { archives.restore_snapshot(&sandbox, &snapshot, in_history).await };
        replace_files(call.permit_archiving(record).await?, restore).await?;
        Ok(v1::RestoreSnapshotResponse {})
    }

    pub async fn delete_snapshot(
        &self,
        caller: Caller,
        request: v1::DeleteSnapshotRequest,
    ) -> Result<v1::DeleteSnapshotResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let snapshot = self.archives.find_snapshot(&member.tenant, &request.id).await?;
        let record = Record {
            thread: snapshot.manifest.thread,
            event: "snapshot deleted".into(),
            message: request.id,
            ..Record::new(Kind::Lifecycle, &member.tenant)
        };
        self.spool.note(member.attribute(record));
        janitor::delete_snapshot(&self.archives, &member.tenant, &snapshot.folder).await.map_err(unavailable)?;
        Ok(v1::DeleteSnapshotResponse {})
    }

    pub async fn export_snapshot(
        &self,
        caller: Caller,
        request: v1::ExportSnapshotRequest,
    ) -> Result<Replies<v1::ExportSnapshotResponse>> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let snapshot = self.archives.readable_snapshot(&member.tenant, &request.id).await?;
        let record = Record {
            thread: snapshot.manifest.thread.clone(),
            event: "snapshot exported".into(),
            message: request.id,
            ..Record::new(Kind::Lifecycle, &member.tenant)
        };
        self.spool.record(member.attribute(record)).await?;
        member.caller.buffers.note_relay();
        let tar = self.archives.export(&member.tenant, &snapshot).await?;
        Ok(tar.map_ok(|data| v1::ExportSnapshotResponse { data }).boxed())
    }
}

/// Runs in a task of its own, since a caller that goes away must not leave half of the files.
pub(super) async fn replace_files<T, F>(
    permit: Permit<Archiving>,
    replace: impl FnOnce(Sandbox) -> F + Send + 'static,
) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send,
{
    let task = tokio::spawn(async move {
        let receipt = permit.receipt();
        let replaced = Box::pin(replace(permit.connect().await?)).await;
        replaced.inspect_err(|refusal| receipt.record_failure(refusal))
    });
    task.await.map_err(|error| Reason::Interrupted.because(error.to_string()))?
}

fn describe(snapshot: Archive) -> v1::Snapshot {
    v1::Snapshot {
        id: snapshot.id().to_owned(),
        thread: snapshot.manifest.thread,
        description: snapshot.manifest.description,
        created_at: Some(wire_time(snapshot.manifest.created_at)),
        bytes: snapshot.manifest.bytes.iter().sum(),
    }
}
