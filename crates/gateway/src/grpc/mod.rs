//! The gRPC front. Each method hands its message to a service of the core, and decides nothing.

mod approvals;
mod audit;
mod commands;
mod files;
mod sessions;
mod snapshots;
mod storage;
mod tenants;

use thimble_core::Caller;
use thimble_proto::Reason;
use tonic::Request;

/// One of the core's services, served by gRPC.
pub struct Grpc<S>(pub S);

/// The caller that the listener has authenticated, and the message.
fn unpack<T>(mut request: Request<T>) -> tonic::Result<(Caller, T)> {
    let caller = request.extensions_mut().remove();
    let caller = caller.ok_or_else(|| Reason::Unauthenticated.because("The call was not authenticated."))?;
    Ok((caller, request.into_inner()))
}
