//! A request that may be sent to a sandbox.

use std::sync::Arc;

use thimble_audit::Record;
use thimble_proto::Result;

use super::{ArchiveLink, Call, Receipt};
use crate::archives::Sandbox;

/// A request that has been limited, decided and recorded. Sending it uses the permit up.
///
/// This is how a command is run:
///
/// ```no_run
/// # use thimble_core::pipeline::{Call, Mode, CheckedCommand, Permit};
/// # use thimble_proto::{Result, internal::RunRequest, v1::{ExecRequest, StatRequest}};
/// async fn run(call: Call, request: ExecRequest) -> Result<()> {
///     let command = CheckedCommand::command(call, request)?;
///     let permit: Permit<RunRequest> = command.permit(Mode::Attached).await?;
///     permit.run().await.map(drop)
/// }
/// ```
///
/// The request cannot be changed after it was judged:
///
/// ```compile_fail,E0616
/// # use thimble_core::pipeline::Permit;
/// # use thimble_proto::internal::RunRequest;
/// fn change(permit: &mut Permit<RunRequest>) {
///     permit.request.script = "rm -rf /".into();
/// }
/// ```
///
/// A permit cannot be made for a request that was not judged:
///
/// ```compile_fail,E0624
/// # use thimble_core::pipeline::{Permit, Receipt};
/// # use thimble_proto::internal::RunRequest;
/// fn forge(receipt: Receipt, request: RunRequest) -> Permit<RunRequest> {
///     Permit::new(receipt, request)
/// }
/// ```
///
/// A permit for something else runs no command:
///
/// ```compile_fail,E0599
/// # use thimble_core::pipeline::Permit;
/// # use thimble_proto::v1::StatRequest;
/// async fn misuse(permit: Permit<StatRequest>) {
///     let _ = permit.run().await;
/// }
/// ```
///
/// And it yields no client of the daemon:
///
/// ```compile_fail,E0624
/// # use thimble_core::pipeline::Permit;
/// # use thimble_proto::v1::StatRequest;
/// async fn go_around(permit: Permit<StatRequest>) {
///     let _ = permit.receipt().connect().await;
/// }
/// ```
pub struct Permit<R> {
    pub(super) receipt: Arc<Receipt>,
    pub(super) request: R,
}

impl<R> Permit<R> {
    pub(super) fn new(receipt: Receipt, request: R) -> Self {
        Self { receipt: Arc::new(receipt), request }
    }

    pub fn receipt(&self) -> Arc<Receipt> {
        self.receipt.clone()
    }
}

/// Stands for saving or restoring all of a session's files, which only its backend may ask for.
pub struct Archiving;

impl Call {
    pub(crate) async fn permit_archiving(self, record: Record) -> Result<Permit<Archiving>> {
        self.member.check_not_sub_agent()?;
        Ok(Permit::new(self.admit_unjudged(Some(record)).await?.changing_files(), Archiving))
    }
}

impl Permit<Archiving> {
    pub(crate) async fn connect(self) -> Result<Sandbox> {
        let daemon = ArchiveLink(self.receipt.connect().await?);
        Ok(Sandbox::new(self.receipt.call.session.clone(), &self.receipt.pod(), daemon))
    }
}
