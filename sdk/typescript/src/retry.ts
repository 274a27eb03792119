// When a failed call is made again. The Python SDK's _retry.py follows the same rules.

import { Broken } from "./connection.js";
import {
  IncarnationChangedError,
  OutcomeUnknownError,
  ResourceExhaustedError,
  ThimbleError,
  UnauthenticatedError,
  UnavailableError,
} from "./errors.js";

const READS = new Set([
  ...["GetSession", "ListSessions", "ListBlockedHosts", "ListSnapshots"],
  ...["Check", "ListProcesses", "WaitProcess", "AttachProcess", "ListTools"],
  ...["Stat", "List", "Read", "Download", "Glob", "Grep", "DownloadDirectory", "Diff"],
  ...["ListApprovals", "WatchApprovals", "GetApproval", "ListGrants"],
  ...["ListRecords", "FollowRecords", "VerifyRecords", "GetReport"],
]);
const SETTERS = new Set([
  ...["OpenSession", "UpdateSession", "CloseSession", "KeepAlive", "IssueToken", "RevokeTokens", "SetCredential"],
  ...["MakeDirectory", "Chmod", "ResetBreaker"],
]);
const COMMANDS = new Set(["Exec", "ExecStream", "StartProcess", "CallTool"]);
/** A gateway that stops ends these with a refusal, and not by breaking the connection. */
const WATCHES = new Set(["WatchApprovals", "FollowRecords"]);
/** An attempt that lasted this long had a working gateway, so its loss begins a new outage. */
const HEALTHY_MS = 1000;
const LONGEST_PAUSE_MS = 1000;
/** These say that a retry did nothing, which must not be taken for the outcome of the call. */
const SILENT_ON_EARLIER_ATTEMPT = [
  Broken,
  UnavailableError,
  ResourceExhaustedError,
  UnauthenticatedError,
  IncarnationChangedError,
];

/**
 * A `full` call reads, or sets a value, so its outcome needs no checking.
 * The SDK can repeat a call `byRequestId`, but a caller who does has a new id.
 */
type Idempotence = "full" | "byRequestId" | "none";

/** The fields of a request that bear on repeating it. */
export interface Conditions {
  requestId?: string;
  append?: boolean;
  createOnly?: boolean;
  expectedSha256?: string;
  control?: { action?: { case?: string } };
}

/** For a method that streams requests, `request` is the first. */
function idempotence(method: string, request: Conditions): Idempotence {
  if (COMMANDS.has(method)) return request.requestId ? "byRequestId" : "none";
  if (method === "Write" || method === "Upload") {
    return request.append || request.createOnly || request.expectedSha256 ? "none" : "full";
  }
  if (method === "ControlProcess") {
    return ["cancel", "resize"].includes(request.control?.action?.case ?? "") ? "full" : "none";
  }
  return READS.has(method) || SETTERS.has(method) ? "full" : "none";
}

/** Which calls may be repeated after this failure: `always`, `if_idempotent` or none. */
function retryOf(error: unknown): string | undefined {
  if (error instanceof Broken) return error.isPermanent ? undefined : error.wasSent ? "if_idempotent" : "always";
  return error instanceof ThimbleError ? error.metadata.retry : undefined;
}

/** The attempts at one call. The patience is for each outage, since a command may outlast many connections. */
export class Attempts {
  readonly #idempotence: Idempotence;
  #began = 0;
  #deadline?: number;
  #pauseMs = 0;
  #isSpent = false;
  #hasReplied = false;
  #wasCut = false;
  #mayHaveRun = false;

  /** There is no `request` if it is a stream that can be read only once. */
  constructor(
    readonly method: string,
    request: Conditions | undefined,
    readonly patienceMs: number,
    readonly isRepeatable: boolean,
  ) {
    this.#idempotence = request ? idempotence(method, request) : "none";
  }

  begin(): void {
    this.#began = performance.now();
    this.#hasReplied = false;
  }

  /** A stream of requests has been read from, so it cannot be sent again. */
  spend(): void {
    this.#isSpent = true;
  }

  replied(): void {
    this.#hasReplied = true;
    // Other readers cannot skip what they have seen.
    this.#isSpent ||= !this.isRepeatable;
  }

  /** Whether an attempt that was refused at the door can be made with another credential. */
  get isUntouched(): boolean {
    return !this.#isSpent && !this.#hasReplied;
  }

  /** Milliseconds to wait before the next attempt, or undefined to give up. */
  pauseAfter(error: unknown): number | undefined {
    const now = performance.now();
    const retry = retryOf(error);
    const isCut = error instanceof Broken && error.wasSent;
    this.#wasCut ||= this.#hasReplied || isCut;
    this.#mayHaveRun ||= this.#wasCut || retry === "if_idempotent";

    const isWatchEnded = error instanceof ThimbleError && WATCHES.has(this.method);
    const wasHealthy = this.#hasReplied || (now - this.#began >= HEALTHY_MS && (isCut || isWatchEnded));
    if (this.#deadline === undefined || wasHealthy) {
      this.#deadline = now + this.patienceMs;
      // The first retry is at once, as the usual cause is a connection that has just been replaced.
      this.#pauseMs = this.#hasReplied ? 50 : 0;
    }

    const isIdempotent = this.isRepeatable || this.#idempotence !== "none";
    const isAllowed = retry === "always" || (retry === "if_idempotent" && isIdempotent);
    if (this.#isSpent || !isAllowed || now >= this.#deadline) return undefined;
    const pauseMs = this.#pauseMs;
    this.#pauseMs = Math.min(2 * pauseMs || 50, LONGEST_PAUSE_MS);
    return pauseMs * (0.5 + Math.random() / 2);
  }

  /** What the caller gets, given the error of the last attempt. */
  explain(error: unknown, url: string): unknown {
    if (!(error instanceof Error)) return error;
    const options = { cause: error.cause ?? error };
    const admitsDoubt = retryOf(error) === "if_idempotent" && !this.#wasCut;
    const isSilent = SILENT_ON_EARLIER_ATTEMPT.some((kind) => error instanceof kind);
    if (this.#mayHaveRun && isSilent && !admitsDoubt && this.#idempotence !== "full") {
      const loss = `Lost the gateway at ${url} during the call (${error.message}).`;
      return new OutcomeUnknownError(
        "OUTCOME_UNKNOWN",
        `${loss} Check what was done before repeating it.`,
        {},
        options,
      );
    }
    if (!(error instanceof Broken)) return error;
    return new UnavailableError("UNAVAILABLE", `Cannot reach the gateway at ${url}: ${error.message}`, {}, options);
  }
}
