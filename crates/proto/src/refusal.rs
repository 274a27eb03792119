//! Why a call is refused: the error of every service. This is the one place where it gets its gRPC code.

use std::{collections::HashMap, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "thimble.dev";

/// Each group, `Code: Variant = "TEXT", ...;`, lists the reasons that have one gRPC code.
macro_rules! reasons {
    ($($code:ident: $($name:ident = $text:literal),+;)+) => {
        /// The `reason` of a `google.rpc.ErrorInfo`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($($name,)+)+ }

        impl Reason {
            pub const ALL: &[Self] = &[$($(Self::$name,)+)+];

            pub fn as_str(self) -> &'static str {
                match self { $($(Self::$name => $text,)+)+ }
            }

            pub fn code(self) -> Code {
                match self { $($(Self::$name)|+ => Code::$code,)+ }
            }
        }
    };
}

reasons! {
    Unauthenticated: Unauthenticated = "UNAUTHENTICATED";
    InvalidArgument: InvalidArgument = "INVALID_ARGUMENT", TenantRequired = "TENANT_REQUIRED",
        RequestIdReused = "REQUEST_ID_REUSED", TooLarge = "TOO_LARGE";
    PermissionDenied: PolicyDenied = "POLICY_DENIED", RoleRequired = "ROLE_REQUIRED", OutOfScope = "OUT_OF_SCOPE",
        ApprovalRejected = "APPROVAL_REJECTED", SelfApproval = "SELF_APPROVAL", NotGranted = "NOT_GRANTED",
        FilePermission = "FILE_PERMISSION";
    NotFound: TenantNotFound = "TENANT_NOT_FOUND", SessionNotFound = "SESSION_NOT_FOUND",
        TemplateNotFound = "TEMPLATE_NOT_FOUND", ProcessNotFound = "PROCESS_NOT_FOUND",
        ApprovalNotFound = "APPROVAL_NOT_FOUND", SnapshotNotFound = "SNAPSHOT_NOT_FOUND",
        CheckpointNotFound = "CHECKPOINT_NOT_FOUND", ToolNotFound = "TOOL_NOT_FOUND", FileNotFound = "FILE_NOT_FOUND";
    AlreadyExists: SessionConflict = "SESSION_CONFLICT", FileExists = "FILE_EXISTS";
    FailedPrecondition: ApprovalRequired = "APPROVAL_REQUIRED", ApprovalClosed = "APPROVAL_CLOSED",
        SessionExpired = "SESSION_EXPIRED", SessionFailed = "SESSION_FAILED", NotIsolated = "NOT_ISOLATED",
        IncarnationChanged = "INCARNATION_CHANGED", TenantAmbiguous = "TENANT_AMBIGUOUS",
        NoShell = "NO_SHELL", NoConfinement = "NO_CONFINEMENT", NoInput = "NO_INPUT", PortClosed = "PORT_CLOSED",
        NotAFile = "NOT_A_FILE", NotADirectory = "NOT_A_DIRECTORY", DirectoryNotEmpty = "DIRECTORY_NOT_EMPTY",
        HashMismatch = "HASH_MISMATCH", NoMatch = "NO_MATCH", AmbiguousMatch = "AMBIGUOUS_MATCH",
        PatchFailed = "PATCH_FAILED", CommandRunning = "COMMAND_RUNNING", NoUndoPoint = "NO_UNDO_POINT",
        ResumeRequired = "RESUME_REQUIRED";
    ResourceExhausted: QuotaExceeded = "QUOTA_EXCEEDED", RateLimited = "RATE_LIMITED",
        TooManyAtOnce = "TOO_MANY_AT_ONCE", BudgetSpent = "BUDGET_SPENT", BreakerOpen = "BREAKER_OPEN",
        DiskFull = "DISK_FULL";
    Aborted: OutcomeUnknown = "OUTCOME_UNKNOWN", Interrupted = "INTERRUPTED";
    Unavailable: SessionNotReady = "SESSION_NOT_READY", Suspending = "SUSPENDING",
        AuditUnavailable = "AUDIT_UNAVAILABLE", StorageUnavailable = "STORAGE_UNAVAILABLE",
        ClusterUnavailable = "CLUSTER_UNAVAILABLE";
    Internal: SandboxFault = "SANDBOX_FAULT";
}

/// A call that was not carried out, or not to its end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// Tells a model what happened, and what to do instead.
    pub message: String,
    /// For programs. docs/api.md lists the keys of each reason.
    pub metadata: Vec<(&'static str, String)>,
    /// Set where waiting helps.
    pub retry_after: Option<Duration>,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: shorten(message.into()), metadata: Vec::new(), retry_after: None }
    }

    /// The reason in a gRPC error, if it is one of Thimble's.
    pub fn of(status: &Status) -> Option<Self> {
        let reason = status.get_details_error_info()?.reason;
        Self::ALL.iter().copied().find(|known| known.as_str() == reason)
    }

    /// Which calls a client may repeat by itself. The server says it, so that all clients agree.
    fn retry(self) -> Option<&'static str> {
        match self {
            // Nothing was done.
            Self::SessionNotReady | Self::Suspending | Self::AuditUnavailable => Some("always"),
            // A write may have gone through before the answer was lost.
            Self::StorageUnavailable | Self::ClusterUnavailable => Some("if_idempotent"),
            _ => None,
        }
    }
}

impl Refusal {
    /// Adds to its metadata.
    #[must_use]
    pub fn with(mut self, key: &'static str, value: impl Into<String>) -> Self {
        self.metadata.push((key, shorten(value.into())));
        self
    }

    #[must_use]
    pub fn retry_after(self, delay: Duration) -> Self {
        let seconds = format!("{:.3}", delay.as_secs_f64());
        let message = format!("{} Try again in {seconds} seconds.", self.message);
        Self { message, retry_after: Some(delay), ..self }.with("retry_after_seconds", seconds)
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let Refusal { reason, message, metadata, retry_after } = refusal;
        let mut metadata: HashMap<_, _> = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        if let Some(retry) = reason.retry() {
            metadata.insert("retry".to_owned(), retry.to_owned());
        }
        let mut details = ErrorDetails::with_error_info(reason.as_str(), DOMAIN, metadata);
        if retry_after.is_some() {
            details.set_retry_info(retry_after);
        }
        Self::with_error_details(reason.code(), message, details)
    }
}

/// For a stream of requests that fails: a message could not be read, or the connection broke.
impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        let fallback = if status.code() == Code::OutOfRange { Reason::TooLarge } else { Reason::Interrupted };
        Reason::of(&status).unwrap_or(fallback).because(status.message())
    }
}

/// Cuts the middle out of a long text. A gRPC status travels in headers, which hold its message twice and escaped, and
/// many clients accept only 8 KiB of headers.
fn shorten(text: String) -> String {
    const HALF: usize = 500;
    if text.len() <= 2 * HALF {
        return text;
    }
    let start = &text[..text.floor_char_boundary(HALF)];
    let end = &text[text.ceil_char_boundary(text.len() - HALF)..];
    format!("{start} ... {end}")
}
