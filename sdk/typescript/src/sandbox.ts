import { randomUUID } from "node:crypto";

import { Files } from "./files.js";
import * as exec from "./gen/thimble/v1/exec_pb.js";
import * as sessions from "./gen/thimble/v1/sessions_pb.js";
import { type Checkpoint, type Snapshot, SnapshotService, type UndoResponse } from "./gen/thimble/v1/storage_pb.js";
import { SessionNotFoundError } from "./errors.js";
import { type Event, toEvents, Process, type Result, toResult } from "./process.js";
import type { Fields } from "./rpc.js";
import { bytes, type CallOptions, type Data, type Options, ThreadRpc } from "./thread.js";

const commands = exec.ExecService.method;
const session = sessions.SessionService.method;
const snapshots = SnapshotService.method;
const CANCEL_TIMEOUT_MS = 5000;

/** Bash syntax, or the words of one program, which no shell reads. */
export type Command = string | readonly string[];

export type ExecOptions = Options<typeof exec.ExecRequestSchema, "command" | "argv" | "stdin" | "timeoutSeconds"> & {
  stdin?: Data;
  /** In seconds. The policy's by default. */
  timeout?: number;
};

export type Scope = Fields<typeof sessions.IssueTokenRequestSchema, "agent">;

export type Check = Omit<exec.CheckResponse, "verdict"> & { verdict: "allow" | "ask" | "deny" };

function execRequest(command: Command, options: ExecOptions = {}): Options<typeof exec.ExecRequestSchema> {
  return {
    ...options,
    ...(typeof command === "string" ? { command } : { argv: [...command] }),
    stdin: options.stdin === undefined ? undefined : bytes(options.stdin),
    timeoutSeconds: options.timeout,
    // A request id runs at most once, which makes a retry safe.
    requestId: options.requestId || randomUUID(),
  };
}

/** The sandbox of one thread, from `Client.open`. */
export class Sandbox implements AsyncDisposable {
  readonly thread: string;
  readonly files: Files;
  readonly #threadRpc: ThreadRpc;
  readonly #ephemeral: boolean;

  constructor(
    threadRpc: ThreadRpc,
    /** Whether opening it made the session. */
    readonly created: boolean,
    ephemeral: boolean,
  ) {
    this.thread = threadRpc.name;
    this.files = new Files(threadRpc);
    this.#threadRpc = threadRpc;
    this.#ephemeral = ephemeral;
  }

  /** The incarnation that calls expect. */
  get incarnation(): string | undefined {
    return this.#threadRpc.incarnation;
  }

  /** The notices of its latest file call or command result, such as that files are not being saved. */
  get notices(): readonly string[] {
    return this.#threadRpc.notices;
  }

  /** Runs a command to its end. */
  async exec(command: Command, options?: ExecOptions): Promise<Result> {
    const call = execRequest(command, options);
    return this.#awaitResult(this.#threadRpc.call(commands.exec, call), call);
  }

  /** Runs a command, with its output as it comes. Leaving the loop early ends the command. */
  async *stream(command: Command, options?: ExecOptions): AsyncGenerator<Event, void> {
    const call = execRequest(command, options);
    const replies = this.#threadRpc.stream(commands.execStream, call, { repeatable: true });
    let isRunning = false;
    try {
      for await (const event of toEvents(this.#threadRpc, replies)) {
        isRunning = event.type !== "result";
        yield event;
      }
    } finally {
      if (isRunning || call.signal?.aborted) await this.#cancel(call.requestId);
    }
  }

  /** The verdict that `exec` would act on now, approvals and grants included. Nothing runs. */
  async check(command: Command, options?: ExecOptions): Promise<Check> {
    const check = await this.#threadRpc.call(commands.check, execRequest(command, options));
    const verdict = exec.Verdict[check.verdict].toLowerCase() as Check["verdict"];
    return { ...check, verdict };
  }

  /** Starts a command that outlives the call. */
  async start(command: Command, options?: ExecOptions): Promise<Process> {
    const started = await this.#threadRpc.call(commands.startProcess, execRequest(command, options));
    return this.process(started.id);
  }

  /** A process that was started earlier, by any client. */
  process(id: string): Process {
    return new Process(this.#threadRpc, id);
  }

  async processes(): Promise<exec.Process[]> {
    const response = await this.#threadRpc.call(commands.listProcesses, {});
    return response.processes;
  }

  async tools(): Promise<exec.Tool[]> {
    const response = await this.#threadRpc.call(commands.listTools, {});
    return response.tools;
  }

  async callTool(
    name: string,
    args: Record<string, unknown> = {},
    options: Options<typeof exec.CallToolRequestSchema, "name" | "argumentsJson"> = {},
  ): Promise<Result> {
    const call = {
      ...options,
      name,
      argumentsJson: JSON.stringify(args),
      requestId: options.requestId || randomUUID(),
    };
    return this.#awaitResult(this.#threadRpc.call(commands.callTool, call), call);
  }

  snapshot(options: CallOptions & { description?: string } = {}): Promise<Snapshot> {
    return this.#threadRpc.call(snapshots.takeSnapshot, options);
  }

  /** Stops every process, and replaces the workspace and home with the snapshot's. */
  async restore(id: string, options?: CallOptions): Promise<void> {
    await this.#threadRpc.call(snapshots.restoreSnapshot, { ...options, id });
  }

  /** The session's checkpoints, oldest first. If the files have changed since the last, it first takes one. */
  history(): Promise<Checkpoint[]> {
    return this.#threadRpc.rpc.all(snapshots.listHistory, { thread: this.thread }, (page) => page.checkpoints);
  }

  /**
   * Returns the files to the checkpoint with this id, or to just before their latest change.
   * An undo is a change too, so a second one takes the first back.
   */
  undo(to?: string, options?: CallOptions): Promise<UndoResponse> {
    return this.#threadRpc.call(snapshots.undo, { ...options, to });
  }

  /** Removes every checkpoint but that of the files as they are now, and returns how many it removed. */
  async eraseHistory(): Promise<number> {
    const response = await this.#threadRpc.call(snapshots.eraseHistory, {});
    return Number(response.checkpoints);
  }

  /** A short-lived credential for a sub-agent. It works for this session alone, and can only narrow. */
  issueToken(agent: string, scope?: Scope): Promise<sessions.IssueTokenResponse> {
    return this.#threadRpc.call(session.issueToken, { ...scope, agent });
  }

  /** This sandbox for a sub-agent, through a token from `issueToken`. Its calls expect `incarnation`. */
  async scoped(agent: string, scope?: Scope, incarnation = this.incarnation): Promise<Sandbox> {
    const { token } = await this.issueToken(agent, scope);
    const threadRpc = new ThreadRpc(this.#threadRpc.rpc.using({ token }), this.thread, incarnation);
    return new Sandbox(threadRpc, false, false);
  }

  /** Ends the tokens issued so far to one sub-agent, or to all. */
  async revokeTokens(agent?: string): Promise<void> {
    await this.#threadRpc.call(session.revokeTokens, { agent });
  }

  /** Fills a credential slot of the template's egress rules. The value never enters the sandbox. */
  async setCredential(slot: string, value: string): Promise<void> {
    await this.#threadRpc.call(session.setCredential, { slot, value });
  }

  async blockedHosts(): Promise<sessions.BlockedHost[]> {
    const response = await this.#threadRpc.call(session.listBlockedHosts, {});
    return response.hosts;
  }

  session(): Promise<sessions.Session> {
    return this.#threadRpc.call(session.getSession, {});
  }

  /** Extends the TTL, narrows the policy, changes egress or suspends. */
  update(changes: Fields<typeof sessions.UpdateSessionRequestSchema>): Promise<sessions.Session> {
    return this.#threadRpc.call(session.updateSession, changes);
  }

  /** Saves the files and releases the pod. Any later call resumes the session. */
  suspend(): Promise<sessions.Session> {
    return this.update({ suspend: true });
  }

  /** Holds off suspension, but not the TTL. */
  keepAlive(): Promise<sessions.Session> {
    return this.#threadRpc.call(session.keepAlive, {});
  }

  /** Destroys the sandbox and its files. One that is already gone is no error. */
  async close(): Promise<void> {
    try {
      await this.#threadRpc.call(session.closeSession, {});
    } catch (error) {
      if (!(error instanceof SessionNotFoundError)) throw error;
    }
  }

  /** A thread outlives a chat turn, so leaving an `await using` block destroys only an ephemeral sandbox. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#ephemeral) await this.close();
  }

  /** Waits for a command's result. If the caller aborts, the command is cancelled too. */
  async #awaitResult(reply: Promise<exec.ExecResponse>, call: CallOptions & { requestId?: string }): Promise<Result> {
    try {
      return toResult(this.#threadRpc, await reply);
    } catch (error) {
      if (call.signal?.aborted) await this.#cancel(call.requestId);
      throw error;
    }
  }

  /**
   * Ends a command now. The gateway keeps a command running for a while after its caller leaves, in case of a retry.
   * A failure here is ignored, since the gateway ends the command after that wait anyway.
   */
  async #cancel(requestId?: string): Promise<void> {
    const control = { action: { case: "cancel", value: true } } as const;
    const call = { requestId, control, signal: AbortSignal.timeout(CANCEL_TIMEOUT_MS) };
    await this.#threadRpc.call(commands.controlProcess, call).catch(() => undefined);
  }
}
