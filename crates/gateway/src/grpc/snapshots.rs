//! `SnapshotService`.

use thimble_core::services::{History, Snapshots};
use thimble_proto::{
    streams::{self, GrpcReplies},
    v1::{self, snapshot_service_server::SnapshotService},
};
use tonic::{Request, Response, Result};

use super::{Grpc, unpack};

impl Grpc<(Snapshots, History)> {
    fn snapshots(&self) -> &Snapshots {
        &self.0.0
    }

    fn history(&self) -> &History {
        &self.0.1
    }
}

#[tonic::async_trait]
impl SnapshotService for Grpc<(Snapshots, History)> {
    type ExportSnapshotStream = GrpcReplies<v1::ExportSnapshotResponse>;

    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Result<Response<v1::Snapshot>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.snapshots().take_snapshot(caller, request).await?))
    }

    async fn list_snapshots(
        &self,
        request: Request<v1::ListSnapshotsRequest>,
    ) -> Result<Response<v1::ListSnapshotsResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.snapshots().list_snapshots(caller, request).await?))
    }

    async fn restore_snapshot(
        &self,
        request: Request<v1::RestoreSnapshotRequest>,
    ) -> Result<Response<v1::RestoreSnapshotResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.snapshots().restore_snapshot(caller, request).await?))
    }

    async fn delete_snapshot(
        &self,
        request: Request<v1::DeleteSnapshotRequest>,
    ) -> Result<Response<v1::DeleteSnapshotResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.snapshots().delete_snapshot(caller, request).await?))
    }

    async fn export_snapshot(
        &self,
        request: Request<v1::ExportSnapshotRequest>,
    ) -> Result<Response<Self::ExportSnapshotStream>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(streams::to_grpc(self.snapshots().export_snapshot(caller, request).await?)))
    }

    async fn list_history(
        &self,
        request: Request<v1::ListHistoryRequest>,
    ) -> Result<Response<v1::ListHistoryResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.history().list_history(caller, request).await?))
    }

    async fn undo(&self, request: Request<v1::UndoRequest>) -> Result<Response<v1::UndoResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.history().undo(caller, request).await?))
    }

    async fn erase_history(
        &self,
        request: Request<v1::EraseHistoryRequest>,
    ) -> Result<Response<v1::EraseHistoryResponse>> {
        let (caller, request) = unpack(request)?;
        Ok(Response::new(self.history().erase_history(caller, request).await?))
    }
}
