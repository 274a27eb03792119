//! The gRPC services. Each turns a request into a call of the pipeline, and its outcome into a reply.

mod approvals;
mod audit;
mod blocked;
mod command;
mod exec;
mod file_actions;
mod files;
mod open;
mod running;
mod sessions;
mod snapshots;
mod spec;
mod storage;
mod sub_agents;
mod tenants;

use std::{fmt::Display, str::FromStr, sync::Arc, time::Duration};

use jiff::Timestamp;
use thimble_model::resources::Role;
use thimble_policy::Verdict;
use thimble_proto::{
    Reason,
    v1::{self, CallOptions, issue_token_request::Operation},
};
use tonic::Request;

use super::{
    Gateway,
    auth::{Caller, Member},
    pipeline::Call,
};

pub use self::blocked::Proxies;

#[derive(Clone)]
pub struct Api(pub Arc<Gateway>);

/// A request that names a thread.
pub trait Addressed {
    fn address(&self) -> (&str, &str, Option<CallOptions>);
}

macro_rules! addressed {
    ($($request:ident)+) => {$(
        impl Addressed for v1::$request {
            fn address(&self) -> (&str, &str, Option<CallOptions>) {
                (&self.tenant, &self.thread, self.options.clone())
            }
        }
    )+};
}

addressed! {
    ExecRequest ControlProcessRequest WaitProcessRequest AttachProcessRequest CallToolRequest ForwardRequest
    StatRequest ListRequest ReadRequest WriteRequest UploadRequest DownloadRequest EditRequest ApplyPatchRequest GlobRequest
    GrepRequest MakeDirectoryRequest MoveRequest ChmodRequest DeleteRequest UploadDirectoryRequest DownloadDirectoryRequest
    MarkRequest DiffRequest TakeSnapshotRequest RestoreSnapshotRequest
}

impl Addressed for v1::SessionRef {
    fn address(&self) -> (&str, &str, Option<CallOptions>) {
        (&self.tenant, &self.thread, None)
    }
}

impl Api {
    fn enter(&self, caller: Caller, request: &impl Addressed, operation: Option<Operation>) -> tonic::Result<Call> {
        let (tenant, thread, options) = request.address();
        self.0.enter(self.0.admit(caller, tenant, &[Role::Agent])?, thread, options, operation)
    }

    /// For a watch: waits for `news`, but at most a second, and gives the member anew if it still has its role.
    async fn pause(&self, member: &Member, role: Role, news: impl Future) -> tonic::Result<Member> {
        let wait = tokio::time::timeout(Duration::from_secs(1), news);
        if self.0.draining.run_until_cancelled(wait).await.is_none() {
            return Err(Reason::ClusterUnavailable.because("The gateway is restarting. Call again."));
        }
        self.0.reauthorize(member, role).await
    }

    /// What a front that shows text must add to the reply of a file call.
    pub fn take_notices(&self, caller: Caller, tenant: &str, thread: &str) -> Vec<String> {
        let member = self.0.authorize(caller, tenant, &[Role::Agent]);
        let Ok(session) = member.and_then(|member| self.0.find_live_session(&member, thread)) else {
            return Vec::new();
        };
        let events = self.0.cluster.working_pod(&session).map(|pod| self.0.take_untold_events(&pod));
        events.into_iter().flatten().chain(self.0.warnings(session.id())).collect()
    }

    fn enter_as_backend(&self, caller: Caller, request: &impl Addressed) -> tonic::Result<Call> {
        let (tenant, thread, options) = request.address();
        self.0.enter(self.0.admit_backend(caller, tenant)?, thread, options, None)
    }
}

/// The caller that the front has authenticated, and the message.
fn unwrap<T>(mut request: Request<T>) -> tonic::Result<(Caller, T)> {
    let caller = request
        .extensions_mut()
        .remove()
        .ok_or_else(|| Reason::Unauthenticated.because("The call was not authenticated."))?;
    Ok((caller, request.into_inner()))
}

fn invalid(field: &str, problem: impl Display) -> tonic::Status {
    Reason::InvalidArgument.because(format!("{field}: {problem}."))
}

fn parse<T: FromStr<Err: Display>>(field: &str, text: &str) -> tonic::Result<T> {
    text.parse().map_err(|error| invalid(field, error))
}

fn parse_given<T: FromStr<Err: Display>>(field: &str, text: &str) -> tonic::Result<Option<T>> {
    (!text.is_empty()).then(|| parse(field, text)).transpose()
}

fn parse_all<T: FromStr<Err: Display>>(field: &str, texts: &[String]) -> tonic::Result<Vec<T>> {
    texts.iter().enumerate().map(|(index, text)| parse(&format!("{field}[{index}]"), text)).collect()
}

fn at_most(field: &str, size: usize, limit: usize, unit: &str) -> tonic::Result<()> {
    if size <= limit {
        Ok(())
    } else {
        Err(Reason::TooLarge.because(format!("{field}: must be at most {limit} {unit}.")))
    }
}

fn wire_time(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

fn wire_verdict(verdict: Verdict) -> i32 {
    match verdict {
        Verdict::Allow => v1::Verdict::Allow,
        Verdict::Ask => v1::Verdict::Ask,
        Verdict::Deny => v1::Verdict::Deny,
    }
    .into()
}

/// The items whose keys come after `token`, as many as fit, and the token of the next page.
fn page<T, M: prost::Message>(
    items: impl IntoIterator<Item = (String, T)>,
    token: &str,
    size: usize,
    message: impl Fn(T) -> M,
) -> (Vec<M>, String) {
    let mut rest: Vec<_> = items.into_iter().filter(|(key, _)| **key > *token).collect();
    rest.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let (mut page, mut bytes, mut last) = (Vec::new(), 0, String::new());
    for (key, item) in rest {
        if page.len() == size || bytes > 2 << 20 {
            return (page, last);
        }
        let message = message(item);
        (bytes, last) = (bytes + message.encoded_len(), key);
        page.push(message);
    }
    (page, String::new())
}
