import type { Client, OpenOptions } from "../client.js";
import { ThimbleError } from "../errors.js";
import type { Sandbox } from "../sandbox.js";

/** One that is forgotten is opened again at its next use. */
const MAX_THREADS = 10_000;
const ENDED = ["SESSION_NOT_FOUND", "SESSION_EXPIRED"];

/** The sandboxes of the threads in recent use. */
export class Threads {
  readonly #open = new Map<string, Promise<Sandbox>>();
  readonly #client: Client;
  readonly #options?: OpenOptions;

  constructor(client: Client, options?: OpenOptions) {
    this.#client = client;
    this.#options = options;
  }

  async get(thread: string): Promise<Sandbox> {
    const opening = this.#open.get(thread) ?? this.#client.open(thread, this.#options);
    this.#open.delete(thread);
    this.#open.set(thread, opening);
    if (this.#open.size > MAX_THREADS) this.#open.delete(this.#open.keys().next().value ?? "");
    try {
      return await opening;
    } catch (error) {
      if (this.#open.get(thread) === opening) this.#open.delete(thread);
      throw error;
    }
  }

  /** A thread whose session has ended gets a new one. The old incarnation is kept, so the model hears of the loss. */
  async use<T>(thread: string, work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const sandbox = await this.get(thread);
    try {
      return await work(sandbox);
    } catch (error) {
      if (!(error instanceof ThimbleError && ENDED.includes(error.reason))) throw error;
      await this.#client.open(thread, this.#options);
      return work(sandbox);
    }
  }
}
