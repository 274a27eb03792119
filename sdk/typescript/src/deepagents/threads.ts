import { IncarnationChangedError, SessionExpiredError, SessionNotFoundError, UnauthenticatedError } from "../errors.js";
import type { Sandbox } from "../sandbox.js";

/** One that is forgotten is opened again at its next use. */
const MAX_THREADS = 10_000;
/** A sub-agent's token ends with time, or with its session. */
const ENDINGS = [SessionNotFoundError, SessionExpiredError, UnauthenticatedError];
const REOPENED = "The thread now has a new sandbox, and its files were lost.";

/** The sandboxes of the threads in recent use. */
export class Threads {
  readonly #recent = new Map<string, Promise<Sandbox>>();

  constructor(readonly open: (thread: string, incarnation?: string) => Promise<Sandbox>) {}

  async get(thread: string): Promise<Sandbox> {
    const opening = this.#recent.get(thread) ?? this.open(thread);
    this.#recent.delete(thread);
    this.#recent.set(thread, opening);
    if (this.#recent.size > MAX_THREADS) this.#recent.delete(this.#recent.keys().next().value ?? "");
    try {
      return await opening;
    } catch (error) {
      if (this.#recent.get(thread) === opening) this.#recent.delete(thread);
      throw error;
    }
  }

  /** A thread whose session has ended gets a new one. The old incarnation is kept, so the model hears of the loss. */
  async use<T>(thread: string, work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const sandbox = await this.get(thread);
    try {
      return await work(sandbox);
    } catch (error) {
      if (!ENDINGS.some((ending) => error instanceof ending)) throw error;
      const fresh = await this.open(thread, sandbox.incarnation);
      this.#recent.set(thread, Promise.resolve(fresh));
      return work(fresh).catch((next: unknown) => {
        if (!(error instanceof SessionExpiredError && next instanceof IncarnationChangedError)) throw next;
        // That error says that nothing was done, but the TTL may have stopped a command midway.
        throw new SessionExpiredError(error.reason, `${error.message} ${REOPENED}`);
      });
    }
  }
}
