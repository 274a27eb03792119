//! Why something is not ready. Each cause gets its condition reason, phase and gRPC reason here.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use thimble_proto::{Reason, Refusal};

use super::Phase;
use crate::text::clip;

pub const READY: &str = "Ready";
pub const ACCEPTED: &str = "Accepted";
pub const SAVED: &str = "Saved";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Starting,
    Unschedulable,
    QuotaExceeded,
    ThreadInUse,
    Suspended,
    Expired,
    Invalid,
    TenantNotFound,
    TenantAmbiguous,
    TemplateNotFound,
    TemplateInvalid,
    PolicyUnusable,
    NotGranted,
    ImageUnavailable,
    PodRejected,
    PodFailed,
    NotIsolated,
    RestoreFailed,
    SaveFailed,
    SaveIncomplete,
}

impl Cause {
    /// A pending session starts by itself when it can. A failed one does too, but only after someone acts.
    pub fn phase(self) -> Phase {
        match self {
            Self::Starting | Self::Unschedulable | Self::QuotaExceeded | Self::ThreadInUse => Phase::Pending,
            Self::Suspended => Phase::Suspended,
            Self::Expired => Phase::Expired,
            _ => Phase::Failed,
        }
    }

    pub fn reason(self) -> Reason {
        match self {
            Self::Starting | Self::Unschedulable | Self::Suspended => Reason::SessionNotReady,
            Self::QuotaExceeded => Reason::QuotaExceeded,
            Self::ThreadInUse => Reason::SessionConflict,
            Self::Expired => Reason::SessionExpired,
            Self::Invalid => Reason::InvalidArgument,
            Self::TenantNotFound => Reason::TenantNotFound,
            Self::TenantAmbiguous => Reason::TenantAmbiguous,
            Self::TemplateNotFound => Reason::TemplateNotFound,
            Self::PolicyUnusable => Reason::PolicyDenied,
            Self::NotGranted => Reason::NotGranted,
            Self::NotIsolated => Reason::NotIsolated,
            Self::SaveFailed | Self::SaveIncomplete | Self::RestoreFailed => Reason::StorageUnavailable,
            Self::TemplateInvalid | Self::ImageUnavailable | Self::PodRejected | Self::PodFailed => {
                Reason::SessionFailed
            }
        }
    }

    pub fn because(self, message: impl AsRef<str>) -> Problem {
        Problem { cause: self, message: clip(message.as_ref(), 1024) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub cause: Cause,
    pub message: String,
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        problem.cause.reason().because(problem.message).with("cause", format!("{:?}", problem.cause))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    /// True or False.
    pub status: String,
    pub reason: String,
    pub message: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Timestamp,
    pub observed_generation: Option<i64>,
}

impl Condition {
    /// A condition that is true unless there is a problem. If `before` has it with the same status, it keeps that
    /// transition time.
    pub fn new(
        kind: &str,
        problem: Option<&Problem>,
        generation: Option<i64>,
        before: &[Self],
        now: Timestamp,
    ) -> Self {
        let status = if problem.is_none() { "True" } else { "False" }.to_owned();
        let unchanged = before.iter().find(|old| old.kind == kind && old.status == status);
        let last_transition_time = match unchanged {
            Some(old) => old.last_transition_time,
            None => now.round(jiff::Unit::Second).unwrap_or(now),
        };
        Self {
            kind: kind.to_owned(),
            reason: problem.map_or(kind.to_owned(), |problem| format!("{:?}", problem.cause)),
            message: problem.map(|problem| problem.message.clone()).unwrap_or_default(),
            last_transition_time,
            observed_generation: generation,
            status,
        }
    }

    /// The problem that the condition of this kind reports, if its reason is a [`Cause`].
    pub fn problem(conditions: &[Self], kind: &str) -> Option<Problem> {
        let condition = conditions.iter().find(|condition| condition.kind == kind)?;
        let cause: Cause = serde_json::from_value(condition.reason.as_str().into()).ok()?;
        Some(cause.because(&condition.message))
    }
}
