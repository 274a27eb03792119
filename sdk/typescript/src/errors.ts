import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";

/** A refusal by the gateway, or a failure to reach it. The message tells a model what to do instead. */
export class ThimbleError extends Error {
  override readonly name = this.constructor.name;

  constructor(
    /** The gateway's reason, such as POLICY_DENIED. Where it gave none, the name of the gRPC code. */
    readonly reason: string,
    message: string,
    readonly metadata: Readonly<Record<string, string>> = {},
    options?: ErrorOptions,
  ) {
    super(message, options);
  }

  /** JSON.stringify would leave out an error's message. */
  toJSON(): Record<string, unknown> {
    return { ...Object.fromEntries(Object.entries(this)), message: this.message };
  }
}

// Classes of the same shape are one type to TypeScript, and `instanceof` could not tell them apart. Each
// `declare protected` field makes its class a distinct type, and does not exist at run time.
export class UnauthenticatedError extends ThimbleError {
  declare protected isUnauthenticated: true;
}
export class InvalidArgumentError extends ThimbleError {
  declare protected isInvalidArgument: true;
}
export class NotFoundError extends ThimbleError {
  declare protected isNotFound: true;
}
export class AlreadyExistsError extends ThimbleError {
  declare protected isAlreadyExists: true;
}
export class PermissionDeniedError extends ThimbleError {
  declare protected isPermissionDenied: true;
}
export class PolicyDeniedError extends PermissionDeniedError {
  declare protected isPolicyDenied: true;
}
export class ApprovalRejectedError extends PermissionDeniedError {
  declare protected isApprovalRejected: true;
}
export class FailedPreconditionError extends ThimbleError {
  declare protected isFailedPrecondition: true;
}
/** Files were lost, and nothing was done. Later calls use the new incarnation and go ahead. */
export class IncarnationChangedError extends FailedPreconditionError {
  declare protected isIncarnationChanged: true;
}
export class UnavailableError extends ThimbleError {
  declare protected isUnavailable: true;
}
/** The call may or may not have had its effect. */
export class OutcomeUnknownError extends ThimbleError {
  declare protected isOutcomeUnknown: true;
}

/** Nothing was done. Repeat the call once the approval is decided. */
export class ApprovalRequiredError extends FailedPreconditionError {
  readonly approvalId = this.metadata.approval ?? "";
}

/** A quota, rate, budget or the circuit breaker. */
export class ResourceExhaustedError extends ThimbleError {
  /** In seconds, if waiting will help. */
  readonly retryAfter = this.metadata.retry_after_seconds ? Number(this.metadata.retry_after_seconds) : undefined;
}
export class SessionNotFoundError extends NotFoundError {
  declare protected isSessionNotFound: true;
}
export class FileNotFoundError extends NotFoundError {
  declare protected isFileNotFound: true;
}
export class CheckpointNotFoundError extends NotFoundError {
  declare protected isCheckpointNotFound: true;
}
export class SessionExpiredError extends FailedPreconditionError {
  declare protected isSessionExpired: true;
}
/** Nothing was done. Repeat the call once the command has ended. */
export class CommandRunningError extends FailedPreconditionError {
  declare protected isCommandRunning: true;
}
/** The history has nothing to return to. */
export class NoUndoPointError extends FailedPreconditionError {
  declare protected isNoUndoPoint: true;
}
/** The session must be resumed first. */
export class ResumeRequiredError extends FailedPreconditionError {
  declare protected isResumeRequired: true;
}
export class QuotaExceededError extends ResourceExhaustedError {
  declare protected isQuotaExceeded: true;
}
export class RateLimitedError extends ResourceExhaustedError {
  declare protected isRateLimited: true;
}

const BY_REASON: Record<string, typeof ThimbleError> = {
  POLICY_DENIED: PolicyDeniedError,
  APPROVAL_REQUIRED: ApprovalRequiredError,
  APPROVAL_REJECTED: ApprovalRejectedError,
  INCARNATION_CHANGED: IncarnationChangedError,
  OUTCOME_UNKNOWN: OutcomeUnknownError,
  SESSION_NOT_FOUND: SessionNotFoundError,
  FILE_NOT_FOUND: FileNotFoundError,
  CHECKPOINT_NOT_FOUND: CheckpointNotFoundError,
  SESSION_EXPIRED: SessionExpiredError,
  COMMAND_RUNNING: CommandRunningError,
  NO_UNDO_POINT: NoUndoPointError,
  RESUME_REQUIRED: ResumeRequiredError,
  QUOTA_EXCEEDED: QuotaExceededError,
  RATE_LIMITED: RateLimitedError,
};

const BY_CODE: Record<string, [string, typeof ThimbleError]> = {
  1: ["CANCELLED", ThimbleError],
  3: ["INVALID_ARGUMENT", InvalidArgumentError],
  4: ["DEADLINE_EXCEEDED", ThimbleError],
  5: ["NOT_FOUND", NotFoundError],
  6: ["ALREADY_EXISTS", AlreadyExistsError],
  7: ["PERMISSION_DENIED", PermissionDeniedError],
  8: ["RESOURCE_EXHAUSTED", ResourceExhaustedError],
  9: ["FAILED_PRECONDITION", FailedPreconditionError],
  10: ["ABORTED", ThimbleError],
  11: ["OUT_OF_RANGE", InvalidArgumentError],
  12: ["UNIMPLEMENTED", ThimbleError],
  13: ["INTERNAL", ThimbleError],
  14: ["UNAVAILABLE", UnavailableError],
  16: ["UNAUTHENTICATED", UnauthenticatedError],
};

// The field numbers of the messages in a status's details, which are read without generated code.
const STATUS_DETAILS = 3;
const ANY_TYPE_URL = 1;
const ANY_VALUE = 2;
const ERROR_INFO_REASON = 1;
const ERROR_INFO_METADATA = 3;
const MAP_KEY = 1;
const MAP_VALUE = 2;

/** The error for a gRPC status. `details` is a google.rpc.Status, whose ErrorInfo has the reason. */
export function errorFromStatus(code: string, message: string, details: Buffer): ThimbleError {
  const info = findErrorInfo(details) ?? Buffer.alloc(0);
  const entries = bytesFields(info, ERROR_INFO_METADATA);
  const metadata = Object.fromEntries(entries.map((entry) => [textField(entry, MAP_KEY), textField(entry, MAP_VALUE)]));
  const [codeName, classOfCode] = BY_CODE[code] ?? ["UNKNOWN", ThimbleError];
  const reason = textField(info, ERROR_INFO_REASON) || codeName;
  const ErrorClass = BY_REASON[reason] ?? classOfCode;
  return new ErrorClass(reason, message, metadata);
}

function findErrorInfo(status: Uint8Array): Uint8Array | undefined {
  for (const detail of bytesFields(status, STATUS_DETAILS)) {
    if (textField(detail, ANY_TYPE_URL).endsWith("/google.rpc.ErrorInfo")) return bytesFields(detail, ANY_VALUE)[0];
  }
  return undefined;
}

/** Every value of one length-delimited field. */
function bytesFields(message: Uint8Array, wanted: number): Uint8Array[] {
  const found = [];
  const reader = new BinaryReader(message);
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    if (number === wanted && type === WireType.LengthDelimited) found.push(reader.bytes());
    else reader.skip(type, number);
  }
  return found;
}

function textField(message: Uint8Array, field: number): string {
  return Buffer.concat(bytesFields(message, field)).toString();
}
