//! Takes, lists, restores and deletes snapshots.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_proto::{Reason, Refusal, Result, v1};
use thimble_store::{trail::Spool, unavailable};

use super::wire_time;
use crate::{
    archives::{self, Archives, Manifest},
    auth::{Admission, Caller},
    fields::at_most,
    janitor,
    pipeline::Pipeline,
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
        let id = archives::new_id();
        let record = Record::lifecycle(call.session(), "snapshot", &id);
        let path = archives::snapshots(&call.member().tenant).join(id.as_str());
        let permit = call.permit_archiving(record).await?;
        let receipt = permit.receipt();
        let daemon = permit.connect().await?;
        let claim = receipt.pod().claim.clone().unwrap_or_default();
        let thread = &receipt.call.session().spec.thread;
        let saved = self.archives.save_archive(&daemon, &claim, &path, (thread, &request.description), true).await;
        Ok(describe(id, saved.inspect_err(|refusal| receipt.record_failure(refusal))?))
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
            let found = self.archives.read_manifest(&folder.clone().join(id.as_str())).await?;
            // One that cannot be read is listed all the same, so that it can be deleted.
            let damaged = || Manifest { description: archives::DAMAGED.into(), ..Manifest::default() };
            Ok::<_, Refusal>(found.map(|manifest| describe(id, manifest.unwrap_or_else(damaged))))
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
        let (path, manifest) = self.archives.snapshot_manifest(&call.member().tenant, &request.id).await?;
        let record = Record::lifecycle(call.session(), "restore", &request.id);
        let permit = call.permit_archiving(record).await?;
        let receipt = permit.receipt();
        let archives = self.archives.clone();
        // A task of its own, since a caller that goes away must not leave half of the files.
        let restore = tokio::spawn(async move {
            let daemon = permit.connect().await?;
            let restored =
                archives.restore_archive(daemon, &receipt.call.member().tenant, &path, &manifest, false).await;
            restored.inspect_err(|refusal| receipt.record_failure(refusal))
        });
        restore.await.map_err(|error| Reason::Interrupted.because(error.to_string()))??;
        Ok(v1::RestoreSnapshotResponse {})
    }

    pub async fn delete_snapshot(
        &self,
        caller: Caller,
        request: v1::DeleteSnapshotRequest,
    ) -> Result<v1::DeleteSnapshotResponse> {
        let member = self.admission.admit_backend(caller, &request.tenant)?;
        let (path, manifest) = self.archives.find_snapshot(&member.tenant, &request.id).await?;
        let record = Record {
            thread: manifest.unwrap_or_default().thread,
            event: "snapshot deleted".into(),
            message: request.id,
            ..Record::new(Kind::Lifecycle, &member.tenant)
        };
        self.spool.note(member.attribute(record));
        janitor::delete_snapshot(&self.archives, &member.tenant, &path).await.map_err(unavailable)?;
        Ok(v1::DeleteSnapshotResponse {})
    }
}

fn describe(id: String, manifest: Manifest) -> v1::Snapshot {
    v1::Snapshot {
        id,
        thread: manifest.thread,
        description: manifest.description,
        created_at: Some(wire_time(manifest.created_at)),
        bytes: manifest.bytes.iter().sum(),
    }
}
