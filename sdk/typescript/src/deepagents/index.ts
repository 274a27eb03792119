import { getConfig, type LangGraphRunnableConfig } from "@langchain/langgraph";
import type * as protocol from "deepagents";

import { Client, type OpenOptions } from "../client.js";
import { InvalidArgumentError, ThimbleError } from "../errors.js";
import type { Approval } from "../gen/thimble/v1/approvals_pb.js";
import type { Result } from "../process.js";
import type { Sandbox, Scope } from "../sandbox.js";
import { thimbleEnv } from "../settings.js";
import { type CallOptions, text } from "../thread.js";
import {
  binaryType,
  executeFailure,
  executeResponse,
  fileInfo,
  isPartial,
  modifiedAt,
  textPage,
  transferError,
} from "./convert.js";
import { type Action, Approvals } from "./review.js";
import { SandboxCache } from "./sandboxes.js";

export type { Decision, ReviewRequest } from "./review.js";

export interface BackendOptions extends Omit<OpenOptions, "ephemeral" | "incarnation" | "signal"> {
  /** The agent's credential. By default, that of the environment. */
  client?: Client;
  /** Passes on the decisions that the graph is resumed with. By default, that of THIMBLE_APPROVER_TOKEN(_FILE). */
  approver?: Client;
  /** One thread for every run, in place of LangGraph's `thread_id`. */
  thread?: string;
  /** Where /large_tool_results and /conversation_history really are. By default in the home directory. */
  artifacts?: string;
}

const ARTIFACTS = /^\/(large_tool_results|conversation_history)(\/|$)/;
const MAX_BINARY_BYTES = 10 << 20;
const MAX_LINES = 2 ** 32;
const MAX_MATCHES = 2 ** 31;

/** An operation on a sandbox. `approval` is set if the call is made after a person's decision. */
type Work<T> = (sandbox: Sandbox, options: CallOptions, approval?: Approval) => Promise<T>;

/** A Deep Agents backend. One instance serves all threads, and opens each one's sandbox at its first use. */
export class ThimbleBackend implements protocol.SandboxBackendProtocolV2 {
  readonly id = "thimble";
  readonly #client: Client;
  readonly #approver?: Client;
  readonly #approvals: Approvals;
  #sandboxes: SandboxCache;
  readonly #thread?: string;
  readonly #artifacts: string;

  constructor({
    client = new Client(),
    approver = defaultApprover(client),
    thread,
    artifacts,
    ...options
  }: BackendOptions = {}) {
    this.#client = client;
    this.#approver = approver;
    this.#approvals = new Approvals(client, approver);
    this.#sandboxes = new SandboxCache((name, incarnation) => client.open(name, { ...options, incarnation }));
    this.#thread = thread;
    this.#artifacts = artifacts ?? "/home/sandbox/.deepagents";
  }

  /** The sandbox of a thread, by default the running graph's: to fill it beforehand, or for a tool of your own. */
  async sandbox(thread?: string): Promise<Sandbox> {
    return this.#sandboxes.get(thread ?? this.#currentThread());
  }

  /** A backend for a sub-agent: the same sandboxes, each with a token that can only narrow. */
  scoped(agent: string, scope?: Scope): ThimbleBackend {
    const backend = new ThimbleBackend({
      client: this.#client,
      approver: this.#approver,
      thread: this.#thread,
      artifacts: this.#artifacts,
    });
    backend.#sandboxes = new SandboxCache((name, incarnation) =>
      this.#sandboxes.use(name, (sandbox) => sandbox.scoped(agent, scope, incarnation)),
    );
    return backend;
  }

  execute(command: string): Promise<protocol.ExecuteResponse> {
    const work: Work<protocol.ExecuteResponse> = async (box, options, approval) => {
      const result = approval?.editedCommand
        ? await execEdited(box, command, approval, options)
        : await box.exec(command, options);
      return executeResponse(result);
    };
    return this.#run(work, executeFailure, { name: "execute", args: { command } });
  }

  ls(path: string): Promise<protocol.LsResult> {
    return this.#runFileTool("ls", { path }, async ({ files }, options) => {
      const entries = await files.list(this.#realPath(path), options);
      return { files: entries.map((info) => fileInfo(info, "/")) };
    });
  }

  read(path: string, offset = 0, limit = 500): Promise<protocol.ReadResult> {
    const work: Work<protocol.ReadResult> = async ({ files }, options) => {
      const realPath = this.#realPath(path);
      const mimeType = binaryType(path);
      if (mimeType) {
        const content = await collectUpTo(MAX_BINARY_BYTES, files.download(realPath, options));
        return content ? { content, mimeType } : { error: `${path} is too large to show.` };
      }
      // A model may send negative, fractional or non-numeric values.
      const lineOffset = Math.max(0, Math.floor(offset) || 0);
      const lineLimit = Math.min(Math.floor(limit) || 0, MAX_LINES);
      if (lineLimit <= 0) return { content: "", mimeType: "text/plain" };
      const range = { lineOffset: BigInt(lineOffset), lineLimit: BigInt(lineLimit) };
      const part = await files.readPart(realPath, { ...options, ...range });
      return textPage(path, lineOffset, part);
    };
    return this.#runFileTool("read_file", { file_path: path }, work);
  }

  readRaw(path: string): Promise<protocol.ReadRawResult> {
    const work: Work<protocol.ReadRawResult> = async ({ files }, options) => {
      const realPath = this.#realPath(path);
      const mimeType = binaryType(path);
      const { info } = await files.stat(realPath, options);
      const time = modifiedAt(info);
      const data = await files.read(realPath, options);
      const content = mimeType ? data : text(data);
      return { data: { content, mimeType: mimeType ?? "text/plain", created_at: time, modified_at: time } };
    };
    return this.#run(work, ({ message }) => ({ error: message }));
  }

  write(path: string, content: string): Promise<protocol.WriteResult> {
    return this.#runFileTool("write_file", { file_path: path, content }, async ({ files }, options) => {
      const data = binaryType(path) ? Buffer.from(content, "base64") : content;
      await files.write(this.#realPath(path), data, options);
      return { path, filesUpdate: null };
    });
  }

  edit(path: string, oldText: string, newText: string, replaceAll = false): Promise<protocol.EditResult> {
    const args = { file_path: path, old_string: oldText, new_string: newText, replace_all: replaceAll };
    return this.#runFileTool("edit_file", args, async ({ files }, options) => {
      const { replacements } = await files.edit(this.#realPath(path), oldText, newText, { ...options, replaceAll });
      return { path, filesUpdate: null, occurrences: Number(replacements) };
    });
  }

  delete(path: string): Promise<protocol.DeleteResult> {
    return this.#runFileTool("delete", { file_path: path }, async ({ files }, options) => {
      // "/" means the workspace in listings and searches, but deleting "/" must not delete the workspace.
      const realPath = path === "/" ? path : this.#realPath(path);
      await files.delete(realPath, { ...options, recursive: true });
      return { path, filesUpdate: null };
    });
  }

  glob(pattern: string, path = "/"): Promise<protocol.GlobResult> {
    return this.#runFileTool("glob", { pattern, path }, async ({ files }, options) => {
      const globOptions = { includeDirectories: true, includeHidden: true, relativePaths: true };
      const found = await files.glob(pattern, { ...options, ...globOptions, path: this.#realPath(path) });
      return { files: found.matches.map((info) => fileInfo(info)), truncated: isPartial(found) };
    });
  }

  grep(
    pattern: string,
    path?: string | null,
    glob?: string | null,
    maxCount?: number | null,
  ): Promise<protocol.GrepResult> {
    return this.#runFileTool("grep", { pattern, path }, async ({ files }, options) => {
      const maxMatches = Math.min(maxCount ?? 0, MAX_MATCHES);
      const found = await files.grep(pattern, {
        ...options,
        path: this.#realPath(path ?? "/"),
        glob: glob ?? "",
        maxMatches,
      });
      const matches = found.matches.flatMap(({ path, line }) =>
        line ? [{ path, line: Number(line.number), text: text(line.text) }] : [],
      );
      return { matches, truncated: isPartial(found) };
    });
  }

  async uploadFiles(uploads: [string, Uint8Array][]): Promise<protocol.FileUploadResponse[]> {
    const responses = [];
    for (const [path, content] of uploads) {
      const work: Work<null> = async ({ files }, options) => {
        await files.write(this.#realPath(path), content, options);
        return null;
      };
      const error = await this.#run(work, transferError);
      responses.push({ path, error });
    }
    return responses;
  }

  async downloadFiles(paths: string[]): Promise<protocol.FileDownloadResponse[]> {
    const responses = [];
    for (const path of paths) {
      const response = await this.#run<protocol.FileDownloadResponse>(
        async ({ files }, options) => {
          const content = await files.read(this.#realPath(path), options);
          return { path, content, error: null };
        },
        (error) => ({ path, content: null, error: transferError(error) }),
      );
      responses.push(response);
    }
    return responses;
  }

  /** Maps a tool's path to the sandbox's. The tools default to "/", by which they mean the project. */
  #realPath(path: string): string {
    if (path === "/") return "/workspace";
    return ARTIFACTS.test(path) ? this.#artifacts + path : path;
  }

  #currentThread(): string {
    const thread: unknown = this.#thread ?? runConfig()?.configurable?.thread_id;
    if (typeof thread === "string" || typeof thread === "number") return String(thread);
    const message = "Name a thread: run the graph with configurable.thread_id, or give the backend a thread.";
    throw new InvalidArgumentError("INVALID_ARGUMENT", message);
  }

  #runFileTool<T>(name: string, args: Action["args"], work: Work<T>): Promise<T | { error: string }> {
    // Never pause for an artifact: it is saved in the same step as its command, which a resume would run again.
    const action = ARTIFACTS.test(String(args.file_path)) ? undefined : { name, args };
    return this.#run<T | { error: string }>(work, ({ message }) => ({ error: message }), action);
  }

  /** Errors are returned, as one that is thrown ends the agent's run. With an `action`, an `ask` pauses the graph. */
  async #run<T, E = T>(work: Work<T>, onError: (error: ThimbleError) => E, action?: Action): Promise<T | E> {
    const thread = this.#currentThread();
    const config = runConfig();
    const attempt = (approval?: Approval) =>
      this.#sandboxes.use(thread, (sandbox) => work(sandbox, { signal: config?.signal }, approval));
    try {
      return await (action ? this.#approvals.run(config, thread, action, attempt) : attempt());
    } catch (error) {
      if (error instanceof ThimbleError) return onError(error);
      throw error;
    }
  }
}

/** Undefined if the chunks hold more than `maxBytes`. */
async function collectUpTo(maxBytes: number, source: AsyncIterable<Uint8Array>): Promise<Buffer | undefined> {
  const chunks = [];
  let size = 0;
  for await (const chunk of source) {
    size += chunk.length;
    if (size > maxBytes) return undefined;
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/**
 * Runs a command that an approver edited. The gateway substitutes the edit only while the original still needs this
 * approval. If a grant or a policy change has allowed the original meanwhile, the edit itself must be sent.
 */
async function execEdited(box: Sandbox, command: string, approval: Approval, options: CallOptions): Promise<Result> {
  const check = await box.check(command, options);
  if (check.verdict !== "allow" || check.approval === approval.id) return box.exec(command, options);
  const result = await box.exec(approval.editedCommand, options);
  result.editedCommand ||= approval.editedCommand;
  return result;
}

function defaultApprover(client: Client): Client | undefined {
  const token = thimbleEnv("APPROVER_TOKEN");
  const tokenFile = thimbleEnv("APPROVER_TOKEN_FILE");
  return (token ?? tokenFile) ? client.using({ token, tokenFile }) : undefined;
}

/** `getConfig` returns undefined outside a graph, though its type does not say so. */
const runConfig = (): LangGraphRunnableConfig | undefined => getConfig();
