import { IncarnationChangedError, SessionExpiredError, SessionNotFoundError, UnauthenticatedError } from "../errors.js";
import type { Sandbox } from "../sandbox.js";

/** A thread that is evicted is opened again at its next use. */
const MAX_THREADS = 10_000;
/** Errors that opening the thread again can mend. A sub-agent's token expires with time, or with its session. */
const REOPEN_ERRORS = [SessionNotFoundError, SessionExpiredError, UnauthenticatedError];
const REOPENED_MESSAGE = "The thread now has a new sandbox, and its files were lost.";

/** The open sandboxes of the most recently used threads. */
export class SandboxCache {
  readonly #recent = new Map<string, Promise<Sandbox>>();

  constructor(readonly open: (thread: string, incarnation?: string) => Promise<Sandbox>) {}

  async get(thread: string): Promise<Sandbox> {
    const opening = this.#recent.get(thread) ?? this.open(thread);
    // A Map keeps the order of insertion, so inserting again marks the thread as the most recent.
    this.#recent.delete(thread);
    this.#recent.set(thread, opening);
    if (this.#recent.size > MAX_THREADS) {
      const oldest = this.#recent.keys().next().value ?? "";
      this.#recent.delete(oldest);
    }
    try {
      return await opening;
    } catch (error) {
      if (this.#recent.get(thread) === opening) this.#recent.delete(thread);
      throw error;
    }
  }

  /**
   * Runs `work` in the thread's sandbox. If the session has ended, opens a new one and tries once more. That attempt
   * still expects the old incarnation, so the model is told that files were lost.
   */
  async use<T>(thread: string, work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const sandbox = await this.get(thread);
    try {
      return await work(sandbox);
    } catch (error) {
      if (!REOPEN_ERRORS.some((kind) => error instanceof kind)) throw error;
      const fresh = await this.open(thread, sandbox.incarnation);
      this.#recent.set(thread, Promise.resolve(fresh));
      return work(fresh).catch((retryError: unknown) => {
        if (!(error instanceof SessionExpiredError && retryError instanceof IncarnationChangedError)) throw retryError;
        // IncarnationChangedError says that nothing was done, but the TTL may have stopped a command midway.
        throw new SessionExpiredError(error.reason, `${error.message} ${REOPENED_MESSAGE}`);
      });
    }
  }
}
