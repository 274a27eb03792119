/// <reference lib="esnext.disposable" preserve="true" />

export { Client, type OpenOptions } from "./client.js";
export {
  AlreadyExistsError,
  ApprovalRejectedError,
  ApprovalRequiredError,
  CheckpointNotFoundError,
  CommandRunningError,
  FailedPreconditionError,
  FileNotFoundError,
  IncarnationChangedError,
  InvalidArgumentError,
  NotFoundError,
  NoUndoPointError,
  OutcomeUnknownError,
  PermissionDeniedError,
  PolicyDeniedError,
  QuotaExceededError,
  RateLimitedError,
  ResourceExhaustedError,
  ResumeRequiredError,
  SessionExpiredError,
  SessionNotFoundError,
  ThimbleError,
  UnauthenticatedError,
  UnavailableError,
} from "./errors.js";
export type { Archive, Content, Files } from "./files.js";
export type { Approval, AskingRule } from "./gen/thimble/v1/approvals_pb.js";
export { type Tool, Verdict } from "./gen/thimble/v1/exec_pb.js";
export { ChangeKind, type FileInfo, FileKind, type Transfer } from "./gen/thimble/v1/files_pb.js";
export { IssueTokenRequest_Operation as Operation, type Session } from "./gen/thimble/v1/sessions_pb.js";
export type { Checkpoint, Snapshot, UndoResponse } from "./gen/thimble/v1/storage_pb.js";
export type { Event, Process, Result } from "./process.js";
export type { Check, Command, ExecOptions, Sandbox, Scope } from "./sandbox.js";
export type { Identity, Settings } from "./settings.js";
export type { CallOptions } from "./thread.js";
