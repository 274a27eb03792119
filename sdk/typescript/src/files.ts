import type { DescMessage } from "@bufbuild/protobuf";

import { FailedPreconditionError } from "./errors.js";
import * as v1 from "./gen/thimble/v1/files_pb.js";
import { bytes, type CallOptions, type Data, type Options, text, type ThreadRpc } from "./thread.js";

const { method } = v1.FileService;
const CHUNK_BYTES = 1 << 20;

/** Content of any size, such as a Node stream. */
export type Content = Data | AsyncIterable<Data>;
/** The pieces of a tar archive. Once all are read, `transfer` says what it holds and what was skipped. */
export type Archive = AsyncGenerator<Uint8Array, void> & { transfer?: v1.Transfer };
/** The options of a call whose `path` is a parameter of its own. */
type PathOptions<I extends DescMessage, Omitted extends string = never> = Options<I, "path" | Omitted>;

/** The files of a sandbox. A relative path is under /workspace, and `~` is /home/sandbox. */
export class Files {
  readonly #thread: ThreadRpc;

  constructor(thread: ThreadRpc) {
    this.#thread = thread;
  }

  stat(path: string, options?: PathOptions<typeof v1.StatRequestSchema>): Promise<v1.StatResponse> {
    return this.#thread.call(method.stat, { ...options, path });
  }

  /** Every entry of a directory, sorted by name. */
  async list(path = "", options?: CallOptions): Promise<v1.FileInfo[]> {
    let entries: v1.FileInfo[] = [];
    for (;;) {
      const startAfter = entries.at(-1)?.path;
      const page = await this.#thread.call(method.list, { ...options, path, startAfter });
      entries = entries.concat(page.entries);
      if (!page.truncated || !page.entries.length) return entries;
    }
  }

  /** The whole file. */
  read(path: string, options?: CallOptions): Promise<Buffer> {
    return concatenate(this.download(path, options));
  }

  async readText(path: string, options?: CallOptions): Promise<string> {
    return text(await this.read(path, options));
  }

  /** Part of a file, by bytes or by lines. */
  readPart(path: string, options?: PathOptions<typeof v1.ReadRequestSchema>): Promise<v1.ReadResponse> {
    return this.#thread.call(method.read, { ...options, path });
  }

  download(path: string, options?: PathOptions<typeof v1.DownloadRequestSchema>): AsyncGenerator<Uint8Array, void> {
    return dataOf(this.#thread.stream(method.download, { ...options, path }));
  }

  /** Replaces a file or appends to it, atomically. Makes missing parent directories. */
  write(
    path: string,
    content: Content,
    options?: PathOptions<typeof v1.WriteRequestSchema, "content">,
  ): Promise<v1.WriteResponse | v1.UploadResponse> {
    const data = typeof content === "string" ? bytes(content) : content;
    if (data instanceof Uint8Array && data.length <= CHUNK_BYTES) {
      return this.#thread.call(method.write, { ...options, path, content: data });
    }
    return this.#thread.call(method.upload, { ...options, path }, uploadMessages(data));
  }

  /** Replaces literal text, which must occur exactly once unless `replaceAll` is set. */
  edit(
    path: string,
    oldText: Data,
    newText: Data,
    options?: PathOptions<typeof v1.EditRequestSchema, "oldText" | "newText">,
  ): Promise<v1.EditResponse> {
    return this.#thread.call(method.edit, { ...options, path, oldText: bytes(oldText), newText: bytes(newText) });
  }

  /** Applies a unified or git diff: all of it, or none. */
  async applyPatch(
    patch: Data,
    options?: Options<typeof v1.ApplyPatchRequestSchema, "patch">,
  ): Promise<v1.FileChange[]> {
    const response = await this.#thread.call(method.applyPatch, { ...options, patch: bytes(patch) });
    return response.files;
  }

  glob(pattern: string, options?: Options<typeof v1.GlobRequestSchema, "pattern">): Promise<v1.GlobResponse> {
    return this.#thread.call(method.glob, { ...options, pattern });
  }

  /** The pattern is literal unless `regex` is set. */
  grep(pattern: string, options?: Options<typeof v1.GrepRequestSchema, "pattern">): Promise<v1.GrepResponse> {
    return this.#thread.call(method.grep, { ...options, pattern });
  }

  async mkdir(path: string, options?: PathOptions<typeof v1.MakeDirectoryRequestSchema>): Promise<void> {
    await this.#thread.call(method.makeDirectory, { ...options, path });
  }

  async move(source: string, destination: string, options?: CallOptions & { overwrite?: boolean }): Promise<void> {
    await this.#thread.call(method.move, { ...options, source, destination });
  }

  async chmod(path: string, mode: number, options?: CallOptions): Promise<void> {
    await this.#thread.call(method.chmod, { ...options, path, mode });
  }

  async delete(path: string, options?: PathOptions<typeof v1.DeleteRequestSchema>): Promise<void> {
    await this.#thread.call(method.delete, { ...options, path });
  }

  /** Unpacks an uncompressed tar archive into a directory. */
  uploadDirectory(
    path: string,
    tar: Content,
    options?: PathOptions<typeof v1.UploadDirectoryRequestSchema, "data" | "done">,
  ): Promise<v1.UploadDirectoryResponse> {
    return this.#thread.call(method.uploadDirectory, { ...options, path }, uploadMessages(tar));
  }

  /** A directory's contents as an uncompressed tar archive. */
  downloadDirectory(path = "", options?: PathOptions<typeof v1.DownloadDirectoryRequestSchema>): Archive {
    const replies = this.#thread.stream(method.downloadDirectory, { ...options, path });
    const archive: Archive = dataOf(replies, (last) => {
      archive.transfer = last.transfer;
    });
    return archive;
  }

  /** Remembers the state of the workspace, for `diff`. */
  async mark(name = "", options?: Options<typeof v1.MarkRequestSchema, "name">): Promise<void> {
    await this.#thread.call(method.mark, { ...options, name });
  }

  /** The patch from a mark to now, fit for `git apply`. Unreadable paths are an error unless `allowPartial`. */
  diff(mark = "", { allowPartial, ...options }: CallOptions & { allowPartial?: boolean } = {}): Promise<Buffer> {
    const checkComplete = ({ unreadable }: v1.DiffResponse) => {
      if (!unreadable.length || allowPartial) return;
      const message = `The patch would leave out what cannot be read: ${unreadable.join(", ")}`;
      throw new FailedPreconditionError("PATCH_INCOMPLETE", message);
    };
    const replies = this.#thread.stream(method.diff, { ...options, mark });
    return concatenate(dataOf(replies, checkComplete));
  }
}

/** The messages of an upload after its first. Content in memory becomes an array, which a retry can send again. */
function uploadMessages(content: Content) {
  const isWhole = typeof content === "string" || content instanceof Uint8Array;
  return isWhole ? [...chunks(content), { done: true }] : streamedUploadMessages(content);
}

async function* streamedUploadMessages(content: AsyncIterable<Data>) {
  for await (const part of content) yield* chunks(part);
  yield { done: true };
}

function* chunks(part: Data) {
  const data = bytes(part);
  for (let start = 0; start < data.length; start += CHUNK_BYTES) {
    yield { data: data.subarray(start, start + CHUNK_BYTES) };
  }
}

/** Yields the data of each reply. `onLast` gets the last reply, which describes the whole transfer. */
export async function* dataOf<R extends { data: Uint8Array }>(
  replies: AsyncIterable<R>,
  onLast?: (last: R) => unknown,
) {
  let last: R | undefined;
  for await (const reply of replies) {
    last = reply;
    if (reply.data.length) yield reply.data;
  }
  if (last) onLast?.(last);
}

async function concatenate(parts: AsyncIterable<Uint8Array>): Promise<Buffer> {
  const all = [];
  for await (const part of parts) all.push(part);
  return Buffer.concat(all);
}
