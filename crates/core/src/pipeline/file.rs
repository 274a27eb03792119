//! Takes a file call through the pipeline. The daemon has the same calls, so one that is allowed is sent as it is.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use thimble_audit::{Kind, Record};
use thimble_model::{
    names::{random_id, short_hash},
    text::clip,
};
use thimble_policy::{Decision, Operation, Policies};
use thimble_proto::{Addressed, Result, v1::issue_token_request};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Streaming};

use super::{Action, Call, Permit, links::Daemon};
use crate::{
    brakes::Used,
    fields::{at_most, invalid},
};

pub const MAX_RECORDED_PATHS: usize = 200;

/// An operation on an absolute path.
pub type Touch = (Operation, String);

/// A stream from a daemon, which only its call's [`Receipt`](super::Receipt) can read.
pub struct DaemonStream<T>(pub(super) Streaming<T>);

/// The part that was judged, and those that follow it.
pub type UploadParts<Q> = stream::Chain<tokio_stream::Once<Q>, ReceiverStream<Q>>;

/// A file request. No other crate can implement this, as none can name a `Daemon`.
pub trait FileAction: Addressed + prost::Message + Clone + Sync + 'static {
    /// What records and approvals call it.
    const NAME: &str;
    /// Whether it takes a file from one path to another. The daemon then refuses it where deleting is denied.
    const MOVES: bool = false;
    /// False if it may change files other than those that `touches` names.
    const NAMES_ALL_CHANGES: bool = true;
    /// Marks are saved with the files.
    const CHANGES_MARKS: bool = false;

    /// The request itself or, for an upload, a stream of them.
    type Sent;
    type Reply: Send;

    /// Its fields that hold a path.
    fn paths(&mut self) -> Vec<&mut String>;

    /// What it would do, by the text of its paths. The daemon judges again where they lead.
    fn touches(&self) -> Result<Vec<Touch>>;

    fn send(daemon: Daemon, request: Self::Sent) -> impl Future<Output = tonic::Result<Response<Self::Reply>>> + Send;

    /// What follows its name in records and approvals.
    fn detail(&self) -> &'static str {
        ""
    }

    /// How many bytes it brings.
    fn payload(&self) -> usize {
        0
    }

    /// What an approver is shown beside its paths.
    fn preview(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Clears the fields that may differ when an approved call is repeated.
    fn clear_varying(&mut self) {}
}

impl Call {
    /// Returns the permit, and the paths that the call changes.
    pub(crate) async fn permit_file<Q: FileAction>(self, mut request: Q) -> Result<(Permit<Q>, Vec<String>)> {
        // Done here, so that the policy and the daemon see the same paths.
        for path in request.paths() {
            if let Some(expanded) = thimble_policy::expand_home(path) {
                *path = expanded;
            }
        }
        let touches = request.touches()?;
        touches.iter().try_for_each(|(_, path)| at_most("path", path.len(), 16 << 10, "bytes"))?;
        let changed: Vec<_> = touches
            .iter()
            .filter(|(operation, _)| *operation != Operation::Read)
            .map(|(_, path)| clip(path, 512))
            .take(MAX_RECORDED_PATHS)
            .collect();
        let needed = if changed.is_empty() {
            issue_token_request::Operation::ReadFiles
        } else {
            issue_token_request::Operation::WriteFiles
        };
        self.require(needed)?;
        let name = [Q::NAME, request.detail()].concat();
        let action = Action {
            judge: &|policies, _| judge(policies, &name, &touches),
            fingerprint: &|| fingerprint(request.clone()),
            record: Record { call: random_id(), ..Record::new(Kind::File, "") },
            env: &BTreeMap::new(),
            stdin: &|| request.preview(),
            cost: Used { bytes_written: request.payload() as u64, ..Used::default() },
            tool: None,
        };
        let (receipt, _) = self.decide(action).await?;
        let receipt = if Q::MOVES { receipt.for_move() } else { receipt };
        let changes_files = !changed.is_empty() || Q::CHANGES_MARKS;
        let receipt = if changes_files { receipt.for_file_change() } else { receipt };
        Ok((Permit::new(receipt, request), changed))
    }
}

impl<Q: FileAction> Permit<Q> {
    pub(crate) async fn send(self, max_wait: Duration) -> Result<Q::Reply>
    where
        Q: FileAction<Sent = Q>,
    {
        self.receipt.forward(max_wait, |daemon| Q::send(daemon, self.request.clone())).await
    }

    /// The daemon takes only the data of the parts after the first.
    pub(crate) async fn upload(self, rest: ReceiverStream<Q>) -> Result<Q::Reply>
    where
        Q: FileAction<Sent = UploadParts<Q>>,
    {
        let parts = tokio_stream::once(self.request).chain(rest);
        self.receipt.forward_once(|daemon| Q::send(daemon, parts)).await
    }
}

/// Stored approvals are found by this, so it must not change between releases.
fn fingerprint<Q: FileAction>(mut request: Q) -> String {
    request.clear_address();
    request.clear_varying();
    short_hash([Q::NAME.as_bytes(), &request.encode_to_vec()])
}

fn judge(policies: &Policies, name: &str, touches: &[Touch]) -> Result<Decision> {
    if touches.is_empty() {
        return Err(invalid("patch", "changes no file"));
    }
    let mut paths: Vec<_> = touches
        .iter()
        .map(|(operation, path)| {
            if *operation == Operation::Delete && name == "patch" { format!("(deletes) {path}") } else { path.clone() }
        })
        .collect();
    paths.dedup();
    Ok(Decision { normalized: format!("{name} {}", paths.join(" ")), ..policies.judge_files(touches) })
}
