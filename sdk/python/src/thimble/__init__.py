"""A sandbox for each agent thread: the client of a Thimble gateway."""

from thimble._async.client import AsyncClient
from thimble._async.files import AsyncFiles
from thimble._async.process import AsyncProcess
from thimble._async.sandbox import AsyncSandbox
from thimble._sync.client import Client
from thimble._sync.files import Files
from thimble._sync.process import Process
from thimble._sync.sandbox import Sandbox
from thimble._types import CallOptions, Decision, ExecOptions, Output, Result, SessionOptions, TokenOptions
from thimble.errors import (
    Aborted,
    AlreadyExists,
    ApprovalRejected,
    ApprovalRequired,
    CheckpointNotFound,
    CommandRunning,
    ConfigurationError,
    FailedPrecondition,
    FileNotFound,
    IncarnationChanged,
    InvalidArgument,
    NotFound,
    NoUndoPoint,
    OutcomeUnknown,
    PermissionDenied,
    PolicyDenied,
    QuotaExceeded,
    RateLimited,
    ResourceExhausted,
    ResumeRequired,
    SessionExpired,
    SessionNotFound,
    ThimbleError,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "Aborted",
    "AlreadyExists",
    "ApprovalRejected",
    "ApprovalRequired",
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "CallOptions",
    "CheckpointNotFound",
    "Client",
    "CommandRunning",
    "ConfigurationError",
    "Decision",
    "ExecOptions",
    "FailedPrecondition",
    "FileNotFound",
    "Files",
    "IncarnationChanged",
    "InvalidArgument",
    "NoUndoPoint",
    "NotFound",
    "OutcomeUnknown",
    "Output",
    "PermissionDenied",
    "PolicyDenied",
    "Process",
    "QuotaExceeded",
    "RateLimited",
    "ResourceExhausted",
    "Result",
    "ResumeRequired",
    "Sandbox",
    "SessionExpired",
    "SessionNotFound",
    "SessionOptions",
    "ThimbleError",
    "TokenOptions",
    "Unauthenticated",
    "Unavailable",
]
