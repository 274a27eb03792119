//! `SnapshotService`.

use thimble_core::services::Snapshots;
use thimble_proto::v1::{self, snapshot_service_server::SnapshotService};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

#[tonic::async_trait]
impl SnapshotService for Grpc<Snapshots> {
    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Result<Response<v1::Snapshot>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.take_snapshot(caller, request).await?))
    }

    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Result<Response<v1::ListSnapshotsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.list_snapshots(caller, request).await?))
    }

    async fn restore_snapshot(
        &self,
        request: Request<v1::RestoreSnapshotRequest>,
    ) -> Result<Response<v1::RestoreSnapshotResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.restore_snapshot(caller, request).await?))
    }

    async fn delete_snapshot(
        &self,
        request: Request<v1::DeleteSnapshotRequest>,
    ) -> Result<Response<v1::DeleteSnapshotResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.0.delete_snapshot(caller, request).await?))
    }
}
