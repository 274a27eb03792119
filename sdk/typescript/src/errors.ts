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

// Classes of the same shape are one type to TypeScript, and `instanceof` could not tell them apart. Hence the markers.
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
/** Files were lost, and nothing was done. The sandbox goes on with the new incarnation. */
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
export class SessionExpiredError extends FailedPreconditionError {
  declare protected isSessionExpired: true;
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
  SESSION_EXPIRED: SessionExpiredError,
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

/** The error for a gRPC status. `details` is a google.rpc.Status, whose ErrorInfo has the reason. */
export function refusal(code: string, message: string, details: Buffer): ThimbleError {
  const any = fields(details, 3).find((detail) => text(detail, 1).endsWith("/google.rpc.ErrorInfo"));
  const info = (any && fields(any, 2)[0]) ?? Buffer.alloc(0);
  const metadata = Object.fromEntries(fields(info, 3).map((entry) => [text(entry, 1), text(entry, 2)]));
  const [codeName, general] = BY_CODE[code] ?? ["UNKNOWN", ThimbleError];
  const reason = text(info, 1) || codeName;
  return new (BY_REASON[reason] ?? general)(reason, message, metadata);
}

/** Every value of one length-delimited field. */
function fields(message: Uint8Array, wanted: number): Uint8Array[] {
  const found = [];
  for (const reader = new BinaryReader(message); reader.pos < reader.len;) {
    const [number, type] = reader.tag();
    if (number === wanted && type === WireType.LengthDelimited) found.push(reader.bytes());
    else reader.skip(type, number);
  }
  return found;
}

const text = (message: Uint8Array, field: number) => Buffer.concat(fields(message, field)).toString();
