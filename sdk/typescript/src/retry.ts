// Decides whether a failed call is retried, and which error the caller gets.
// The Python SDK's _retry.py follows the same rules.

import { ConnectionError } from "./connection.js";
import {
  IncarnationChangedError,
  OutcomeUnknownError,
  ResourceExhaustedError,
  ThimbleError,
  UnauthenticatedError,
  UnavailableError,
} from "./errors.js";

const READS = new Set([
  ...["GetSession", "ListSessions", "ListBlockedHosts", "ListSnapshots", "ExportSnapshot", "ListHistory"],
  ...["Check", "ListProcesses", "WaitProcess", "AttachProcess", "ListTools"],
  ...["Stat", "List", "Read", "Download", "Glob", "Grep", "DownloadDirectory", "Diff"],
  ...["ListApprovals", "WatchApprovals", "GetApproval", "ListGrants"],
  ...["ListRecords", "FollowRecords", "VerifyRecords", "GetReport"],
]);
const SETTERS = new Set([
  ...["OpenSession", "UpdateSession", "CloseSession", "KeepAlive", "IssueToken", "RevokeTokens", "SetCredential"],
  ...["MakeDirectory", "Chmod", "ResetBreaker", "EraseHistory"],
]);
const COMMANDS = new Set(["Exec", "ExecStream", "StartProcess", "CallTool"]);
/** A gateway that shuts down ends these streams with an error status, not by breaking the connection. */
const WATCHES = new Set(["WatchApprovals", "FollowRecords"]);
/** An attempt that lasted this long had a working gateway, so its loss begins a new outage. */
const HEALTHY_MS = 1000;
const FIRST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 1000;
/** These errors say that the last attempt did nothing. An earlier attempt may still have had its effect. */
const NO_EFFECT_ERRORS = [
  ConnectionError,
  UnavailableError,
  ResourceExhaustedError,
  UnauthenticatedError,
  IncarnationChangedError,
];

/**
 * - `full`: the call reads or sets a value, so anyone can repeat it.
 * - `byRequestId`: the SDK can repeat it with the same id. A caller who repeats it gets a new id, and runs it twice.
 * - `none`: repeating it may repeat its effect.
 */
type Idempotence = "full" | "byRequestId" | "none";

/** The fields of a request that decide whether it is idempotent. */
export interface IdempotenceFields {
  requestId?: string;
  append?: boolean;
  createOnly?: boolean;
  expectedSha256?: string;
  control?: { action?: { case?: string } };
}

/** For a method that streams requests, `request` is the first. */
function idempotence(method: string, request: IdempotenceFields): Idempotence {
  if (COMMANDS.has(method)) return request.requestId ? "byRequestId" : "none";
  if (method === "Write" || method === "Upload") {
    return request.append || request.createOnly || request.expectedSha256 ? "none" : "full";
  }
  if (method === "ControlProcess") {
    const action = request.control?.action?.case;
    return action === "cancel" || action === "resize" ? "full" : "none";
  }
  return READS.has(method) || SETTERS.has(method) ? "full" : "none";
}

/** Which calls may be repeated after this failure: `always`, `if_idempotent` or none. */
function retryHint(error: unknown): string | undefined {
  if (error instanceof ConnectionError) {
    if (error.isPermanent) return undefined;
    return error.wasSent ? "if_idempotent" : "always";
  }
  return error instanceof ThimbleError ? error.metadata.retry : undefined;
}

/** The retry state of one call. `retryForMs` applies to each outage, as a command may outlast many connections. */
export class Attempts {
  readonly #idempotence: Idempotence;
  #attemptStartedAt = 0;
  /** When to give up on the current outage. */
  #deadline?: number;
  #pauseMs = 0;
  /** Part of a stream was consumed, and cannot be sent or read again. */
  #isStreamConsumed = false;
  /** The current attempt has received a reply. */
  #hasReplied = false;
  /** Some attempt lost its connection after it was sent, or failed after a reply. */
  #wasInterrupted = false;
  /** Some attempt may have had its effect. */
  #mayHaveRun = false;

  /** There is no `request` if it is a stream that can be read only once. */
  constructor(
    readonly method: string,
    request: IdempotenceFields | undefined,
    readonly retryForMs: number,
    readonly isRepeatable: boolean,
  ) {
    this.#idempotence = request ? idempotence(method, request) : "none";
  }

  begin(): void {
    this.#attemptStartedAt = performance.now();
    this.#hasReplied = false;
  }

  /** A stream of requests has been read from, so it cannot be sent again. */
  markRequestsConsumed(): void {
    this.#isStreamConsumed = true;
  }

  replied(): void {
    this.#hasReplied = true;
    // Only the reader of a repeatable stream skips the replies that it has already seen.
    this.#isStreamConsumed ||= !this.isRepeatable;
  }

  /** Whether nothing was consumed or received, so that the call can be sent again with another credential. */
  get canResend(): boolean {
    return !this.#isStreamConsumed && !this.#hasReplied;
  }

  /** Milliseconds to wait before the next attempt, or undefined to give up. */
  pauseAfter(error: unknown): number | undefined {
    const now = performance.now();
    const retry = retryHint(error);
    const isLostAfterSending = error instanceof ConnectionError && error.wasSent;
    this.#wasInterrupted ||= this.#hasReplied || isLostAfterSending;
    this.#mayHaveRun ||= this.#wasInterrupted || retry === "if_idempotent";

    const isWatchEnded = error instanceof ThimbleError && WATCHES.has(this.method);
    const hasLasted = now - this.#attemptStartedAt >= HEALTHY_MS;
    const wasHealthy = this.#hasReplied || (hasLasted && (isLostAfterSending || isWatchEnded));
    if (this.#deadline === undefined || wasHealthy) {
      this.#deadline = now + this.retryForMs;
      // The first retry is at once, as the usual cause is a connection that has just been replaced.
      this.#pauseMs = this.#hasReplied ? FIRST_PAUSE_MS : 0;
    }

    const isIdempotent = this.isRepeatable || this.#idempotence !== "none";
    const isAllowed = retry === "always" || (retry === "if_idempotent" && isIdempotent);
    if (this.#isStreamConsumed || !isAllowed || now >= this.#deadline) return undefined;
    const pauseMs = this.#pauseMs;
    this.#pauseMs = pauseMs === 0 ? FIRST_PAUSE_MS : Math.min(2 * pauseMs, LONGEST_PAUSE_MS);
    const jitter = 0.5 + Math.random() / 2;
    return pauseMs * jitter;
  }

  /** What the caller gets, given the error of the last attempt. */
  finalError(error: unknown, url: string): unknown {
    if (!(error instanceof Error)) return error;
    const options = { cause: error.cause ?? error };
    // An error marked `if_idempotent` already tells the caller that the call may have run.
    const reportsUncertainty = retryHint(error) === "if_idempotent" && !this.#wasInterrupted;
    const impliesNoEffect = NO_EFFECT_ERRORS.some((kind) => error instanceof kind) && !reportsUncertainty;
    if (this.#mayHaveRun && impliesNoEffect && this.#idempotence !== "full") {
      const loss = `Lost the gateway at ${url} during the call (${error.message}).`;
      return new OutcomeUnknownError(
        "OUTCOME_UNKNOWN",
        `${loss} Check what was done before repeating it.`,
        {},
        options,
      );
    }
    if (!(error instanceof ConnectionError)) return error;
    return new UnavailableError("UNAVAILABLE", `Cannot reach the gateway at ${url}: ${error.message}`, {}, options);
  }
}
