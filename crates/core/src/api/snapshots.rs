//! `SnapshotService`.

use futures::{StreamExt, TryStreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_proto::{
    Reason,
    v1::{self, snapshot_service_server::SnapshotService},
};
use thimble_store::unavailable;
use tonic::{Request, Response, Result};

use super::{Api, at_most, unwrap, wire_time};
use crate::{
    archives::{self, Manifest},
    janitor,
};

const PAGE: usize = 200;

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Result<Response<v1::Snapshot>> {
        let (caller, request) = unwrap(request)?;
        at_most("description", request.description.len(), 1024, "bytes")?;
        let (call, id) = (self.enter_as_backend(caller, &request)?, archives::new_id());
        let (record, path) = (
            Record::lifecycle(&call.session, "snapshot", &id),
            archives::snapshots(&call.member.tenant).join(id.as_str()),
        );
        let permit = call.permit_unjudged(Some(record)).await?;
        let daemon = permit.connect().await?;
        let claim = permit.pod().claim.clone().unwrap_or_default();
        let saved = self
            .0
            .save_archive(&daemon, &claim, &path, (&permit.call.session.spec.thread, &request.description), true)
            .await;
        Ok(describe(id, saved.inspect_err(|status| permit.record_failure(status))?).into())
    }

    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Result<Response<v1::ListSnapshotsResponse>> {
        let (caller, request) = unwrap(request)?;
        let folder = archives::snapshots(&self.0.admit_backend(caller, &request.tenant)?.tenant);
        let ids =
            self.0.store.folders(&folder).await.map_err(unavailable)?.into_iter().filter(|id| *id > request.page_token);
        let read = async |id: String| {
            let found = self.0.read_manifest(&folder.clone().join(id.as_str())).await?;
            // One that cannot be read is listed all the same, so that it can be deleted.
            let damaged = || Manifest { description: archives::DAMAGED.into(), ..Manifest::default() };
            Ok::<_, tonic::Status>(found.map(|manifest| describe(id, manifest.unwrap_or_else(damaged))))
        };
        let is_wanted = |snapshot: &v1::Snapshot| request.thread.is_empty() || snapshot.thread == request.thread;
        let wanted = stream::iter(ids)
            .map(read)
            .buffered(16)
            .try_filter_map(|snapshot| std::future::ready(Ok(snapshot.filter(is_wanted))));
        let snapshots: Vec<_> = wanted.take(PAGE).boxed().try_collect().await?;
        let next_page_token = snapshots.get(PAGE - 1).map(|last| last.id.clone()).unwrap_or_default();
        Ok(v1::ListSnapshotsResponse { snapshots, next_page_token }.into())
    }

    async fn restore_snapshot(
        &self,
        request: Request<v1::RestoreSnapshotRequest>,
    ) -> Result<Response<v1::RestoreSnapshotResponse>> {
        let (caller, request) = unwrap(request)?;
        let call = self.enter_as_backend(caller, &request)?;
        let (path, manifest) = self.0.snapshot_manifest(&call.member.tenant, &request.id).await?;
        let record = Record::lifecycle(&call.session, "restore", &request.id);
        let (permit, gateway) = (call.permit_unjudged(Some(record)).await?, self.0.clone());
        // A caller that goes away must not leave half of the files.
        let restore = tokio::spawn(async move {
            gateway
                .restore_archive(permit.connect().await?, &permit.call.member.tenant, &path, &manifest, false)
                .await
                .inspect_err(|status| permit.record_failure(status))
        });
        restore.await.map_err(|error| Reason::Interrupted.because(error.to_string()))??;
        Ok(v1::RestoreSnapshotResponse {}.into())
    }

    async fn delete_snapshot(
        &self,
        request: Request<v1::DeleteSnapshotRequest>,
    ) -> Result<Response<v1::DeleteSnapshotResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit_backend(caller, &request.tenant)?;
        let (path, manifest) = self.0.find_snapshot(&member.tenant, &request.id).await?;
        let record = Record {
            thread: manifest.unwrap_or_default().thread,
            event: "snapshot deleted".into(),
            message: request.id,
            ..Record::new(Kind::Lifecycle, &member.tenant)
        };
        self.0.spool.note(member.sign(record));
        janitor::delete_snapshot(&self.0, &member.tenant, &path).await.map_err(unavailable)?;
        Ok(v1::DeleteSnapshotResponse {}.into())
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
