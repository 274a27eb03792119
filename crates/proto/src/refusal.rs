//! Why a call is refused. This is the one place where causes get their gRPC codes.

use std::{collections::HashMap, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "thimble.dev";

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
        ToolNotFound = "TOOL_NOT_FOUND", FileNotFound = "FILE_NOT_FOUND";
    AlreadyExists: SessionConflict = "SESSION_CONFLICT", FileExists = "FILE_EXISTS";
    FailedPrecondition: ApprovalRequired = "APPROVAL_REQUIRED", ApprovalClosed = "APPROVAL_CLOSED",
        SessionExpired = "SESSION_EXPIRED", SessionFailed = "SESSION_FAILED", NotIsolated = "NOT_ISOLATED",
        IncarnationChanged = "INCARNATION_CHANGED", TenantAmbiguous = "TENANT_AMBIGUOUS",
        NoShell = "NO_SHELL", NoConfinement = "NO_CONFINEMENT", NoInput = "NO_INPUT", PortClosed = "PORT_CLOSED",
        NotAFile = "NOT_A_FILE", NotADirectory = "NOT_A_DIRECTORY", DirectoryNotEmpty = "DIRECTORY_NOT_EMPTY",
        HashMismatch = "HASH_MISMATCH", NoMatch = "NO_MATCH", AmbiguousMatch = "AMBIGUOUS_MATCH",
        PatchFailed = "PATCH_FAILED";
    ResourceExhausted: QuotaExceeded = "QUOTA_EXCEEDED", RateLimited = "RATE_LIMITED",
        TooManyAtOnce = "TOO_MANY_AT_ONCE", BudgetSpent = "BUDGET_SPENT", BreakerOpen = "BREAKER_OPEN",
        DiskFull = "DISK_FULL";
    Aborted: OutcomeUnknown = "OUTCOME_UNKNOWN", Interrupted = "INTERRUPTED";
    Unavailable: SessionNotReady = "SESSION_NOT_READY", Suspending = "SUSPENDING",
        AuditUnavailable = "AUDIT_UNAVAILABLE", StorageUnavailable = "STORAGE_UNAVAILABLE",
        ClusterUnavailable = "CLUSTER_UNAVAILABLE";
    Internal: SandboxFault = "SANDBOX_FAULT";
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Status {
        self.with(message, &[])
    }

    pub fn with(self, message: impl Into<String>, metadata: &[(&str, &str)]) -> Status {
        Status::with_error_details(self.code(), bounded(message.into()), self.details(metadata))
    }

    pub fn retry_after(self, message: &str, delay: Duration) -> Status {
        let seconds = format!("{:.3}", delay.as_secs_f64());
        let mut details = self.details(&[("retry_after_seconds", &seconds)]);
        details.set_retry_info(Some(delay));
        Status::with_error_details(self.code(), format!("{message} Try again in {seconds} seconds."), details)
    }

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

    fn details(self, metadata: &[(&str, &str)]) -> ErrorDetails {
        let mut metadata: HashMap<_, _> =
            metadata.iter().map(|&(key, value)| (key.to_owned(), bounded(value.to_owned()))).collect();
        metadata.extend(self.retry().map(|retry| ("retry".to_owned(), retry.to_owned())));
        ErrorDetails::with_error_info(self.as_str(), DOMAIN, metadata)
    }
}

/// A status travels in headers, escaped and twice over, and many clients accept only 8 KiB of them.
fn bounded(text: String) -> String {
    const HALF: usize = 500;
    if text.len() <= 2 * HALF {
        return text;
    }
    format!("{} ... {}", &text[..text.floor_char_boundary(HALF)], &text[text.ceil_char_boundary(text.len() - HALF)..])
}
