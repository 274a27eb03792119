import { getConfig, type LangGraphRunnableConfig } from "@langchain/langgraph";
import type * as protocol from "deepagents";

import { Client, type OpenOptions } from "../client.js";
import { InvalidArgumentError, ThimbleError } from "../errors.js";
import type { Approval } from "../gen/thimble/v1/approvals_pb.js";
import type { Result } from "../process.js";
import type { Sandbox, Scope } from "../sandbox.js";
import { variable } from "../settings.js";
import { type CallOptions, text } from "../thread.js";
import { binaryType, executed, fileInfo, isPartial, modifiedAt, notExecuted, transferError } from "./dialect.js";
import { type Action, Approvals } from "./review.js";
import { Threads } from "./threads.js";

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

/** The `approval` is there if the call is made after a person's decision. */
type Work<T> = (sandbox: Sandbox, options: CallOptions, approval?: Approval) => Promise<T>;

/** A Deep Agents backend. One instance serves all threads, and opens each one's sandbox at its first use. */
export class ThimbleBackend implements protocol.SandboxBackendProtocolV2 {
  readonly id = "thimble";
  readonly #client: Client;
  readonly #approver?: Client;
  readonly #approvals: Approvals;
  #threads: Threads;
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
    this.#threads = new Threads((name, incarnation) => client.open(name, { ...options, incarnation }));
    this.#thread = thread;
    this.#artifacts = artifacts ?? "/home/sandbox/.deepagents";
  }

  /** The sandbox of a thread, by default the running graph's: to fill it beforehand, or for a tool of your own. */
  async sandbox(thread?: string): Promise<Sandbox> {
    return this.#threads.get(thread ?? this.#currentThread());
  }

  /** A backend for a sub-agent: the same sandboxes, each with a token that can only narrow. */
  scoped(agent: string, scope?: Scope): ThimbleBackend {
    const same = { client: this.#client, approver: this.#approver, thread: this.#thread, artifacts: this.#artifacts };
    const backend = new ThimbleBackend(same);
    backend.#threads = new Threads((name, incarnation) =>
      this.#threads.use(name, (sandbox) => sandbox.scoped(agent, scope, incarnation)),
    );
    return backend;
  }

  execute(command: string): Promise<protocol.ExecuteResponse> {
    const work: Work<protocol.ExecuteResponse> = async (box, options, approval) =>
      executed(
        await (approval?.editedCommand ? execEdited(box, command, approval, options) : box.exec(command, options)),
      );
    return this.#run(work, notExecuted, { name: "execute", args: { command } });
  }

  ls(path: string): Promise<protocol.LsResult> {
    return this.#file("ls", { path }, async ({ files }, options) => ({
      files: (await files.list(this.#place(path), options)).map((info) => fileInfo(info, "/")),
    }));
  }

  read(path: string, offset = 0, limit = 500): Promise<protocol.ReadResult> {
    return this.#file("read_file", { file_path: path }, async ({ files }, options): Promise<protocol.ReadResult> => {
      const [place, mimeType] = [this.#place(path), binaryType(path)];
      if (mimeType) {
        const chunks = [];
        let size = 0;
        for await (const chunk of files.download(place, options)) {
          if ((size += chunk.length) > MAX_BINARY_BYTES) return { error: `${path} is too large to show.` };
          chunks.push(chunk);
        }
        return { content: Buffer.concat(chunks), mimeType };
      }
      const [first, most] = [Math.max(0, Math.floor(offset) || 0), Math.min(Math.floor(limit), 2 ** 32)];
      if (!(most > 0)) return { content: "", mimeType: "text/plain" };
      const part = await files.readPart(place, { ...options, lineOffset: BigInt(first), lineLimit: BigInt(most) });
      if (part.binary) return { error: `${path} is a binary file. Use a command to look into it.` };
      const content = text(part.content);
      const totalLines = part.totalLines === undefined ? undefined : Number(part.totalLines);
      if (!content && part.size) return { error: `The offset ${first} is past the end of ${path}.` };
      if (!content) return { content, mimeType: "text/plain" };
      const endLine = first + content.replace(/\n$/, "").split("\n").length;
      const nextOffset = part.nextOffset < part.size ? endLine : undefined;
      return { content, mimeType: "text/plain", totalLines, startLine: first + 1, endLine, nextOffset };
    });
  }

  readRaw(path: string): Promise<protocol.ReadRawResult> {
    const work: Work<protocol.ReadRawResult> = async ({ files }, options) => {
      const [place, mimeType] = [this.#place(path), binaryType(path)];
      const time = modifiedAt((await files.stat(place, options)).info);
      const data = await files.read(place, options);
      const content = mimeType ? data : text(data);
      return { data: { content, mimeType: mimeType ?? "text/plain", created_at: time, modified_at: time } };
    };
    return this.#run(work, ({ message }) => ({ error: message }));
  }

  write(path: string, content: string): Promise<protocol.WriteResult> {
    return this.#file("write_file", { file_path: path, content }, async ({ files }, options) => {
      await files.write(this.#place(path), binaryType(path) ? Buffer.from(content, "base64") : content, options);
      return { path, filesUpdate: null };
    });
  }

  edit(path: string, oldText: string, newText: string, replaceAll = false): Promise<protocol.EditResult> {
    const args = { file_path: path, old_string: oldText, new_string: newText, replace_all: replaceAll };
    return this.#file("edit_file", args, async ({ files }, options) => {
      const { replacements } = await files.edit(this.#place(path), oldText, newText, { ...options, replaceAll });
      return { path, filesUpdate: null, occurrences: Number(replacements) };
    });
  }

  delete(path: string): Promise<protocol.DeleteResult> {
    return this.#file("delete", { file_path: path }, async ({ files }, options) => {
      // The root stands for the workspace in searches, but must not here.
      await files.delete(path === "/" ? path : this.#place(path), { ...options, recursive: true });
      return { path, filesUpdate: null };
    });
  }

  glob(pattern: string, path = "/"): Promise<protocol.GlobResult> {
    return this.#file("glob", { pattern, path }, async ({ files }, options) => {
      const dialect = { includeDirectories: true, includeHidden: true, relativePaths: true };
      const found = await files.glob(pattern, { ...options, ...dialect, path: this.#place(path) });
      return { files: found.matches.map((info) => fileInfo(info)), truncated: isPartial(found) };
    });
  }

  grep(
    pattern: string,
    path?: string | null,
    glob?: string | null,
    most?: number | null,
  ): Promise<protocol.GrepResult> {
    return this.#file("grep", { pattern, path }, async ({ files }, options) => {
      const maxMatches = Math.min(most ?? 0, 2 ** 31);
      const found = await files.grep(pattern, {
        ...options,
        path: this.#place(path ?? "/"),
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
      const work: Work<null> = ({ files }, options) =>
        files.write(this.#place(path), content, options).then(() => null);
      responses.push({ path, error: await this.#run(work, transferError) });
    }
    return responses;
  }

  async downloadFiles(paths: string[]): Promise<protocol.FileDownloadResponse[]> {
    const responses = [];
    for (const path of paths) {
      const response = await this.#run<protocol.FileDownloadResponse>(
        async ({ files }, options) => ({ path, content: await files.read(this.#place(path), options), error: null }),
        (error) => ({ path, content: null, error: transferError(error) }),
      );
      responses.push(response);
    }
    return responses;
  }

  /** The tools' default path is the root, by which they mean the project. */
  #place(path: string): string {
    if (path === "/") return "/workspace";
    return ARTIFACTS.test(path) ? this.#artifacts + path : path;
  }

  #currentThread(): string {
    const thread: unknown = this.#thread ?? runConfig()?.configurable?.thread_id;
    if (typeof thread === "string" || typeof thread === "number") return String(thread);
    const message = "Name a thread: run the graph with configurable.thread_id, or give the backend a thread.";
    throw new InvalidArgumentError("INVALID_ARGUMENT", message);
  }

  #file<T>(name: string, args: Action["args"], work: Work<T>): Promise<T | { error: string }> {
    // A large result is saved in the same step as its command, which a resume would run again.
    const action = ARTIFACTS.test(String(args.file_path)) ? undefined : { name, args };
    return this.#run<T | { error: string }>(work, ({ message }) => ({ error: message }), action);
  }

  /** Errors are returned, as one that is thrown ends the agent's run. With an `action`, an `ask` pauses the graph. */
  async #run<T, E = T>(work: Work<T>, failed: (error: ThimbleError) => E, action?: Action): Promise<T | E> {
    const thread = this.#currentThread();
    const config = runConfig();
    const attempt = (approval?: Approval) =>
      this.#threads.use(thread, (sandbox) => work(sandbox, { signal: config?.signal }, approval));
    try {
      return await (action ? this.#approvals.run(config, thread, action, attempt) : attempt());
    } catch (error) {
      if (error instanceof ThimbleError) return failed(error);
      throw error;
    }
  }
}

/** The gateway swaps in the edit only while it needs this approval. Otherwise the original would run. */
async function execEdited(box: Sandbox, command: string, approval: Approval, options: CallOptions): Promise<Result> {
  const check = await box.check(command, options);
  if (check.verdict !== "allow" || check.approval === approval.id) return box.exec(command, options);
  const result = await box.exec(approval.editedCommand, options);
  result.editedCommand ||= approval.editedCommand;
  return result;
}

function defaultApprover(client: Client): Client | undefined {
  const [token, tokenFile] = [variable("APPROVER_TOKEN"), variable("APPROVER_TOKEN_FILE")];
  return (token ?? tokenFile) ? client.using({ token, tokenFile }) : undefined;
}

/** Outside a graph there is none, whatever its type says. */
const runConfig = (): LangGraphRunnableConfig | undefined => getConfig();
