import type { MessageInitShape } from "@bufbuild/protobuf";

import {
  type ControlSchema,
  type ExecResponse,
  ExecService,
  type ProcessEvent,
  type WaitProcessRequestSchema,
} from "./gen/thimble/v1/exec_pb.js";
import { stringifiable } from "./json.js";
import { bytes, type CallOptions, type Data, type Options, text, type ThreadRpc } from "./thread.js";

const { attachProcess, controlProcess, waitProcess } = ExecService.method;

/** How a command ended. An exit code other than 0 is a result, not an error. */
export interface Result extends Omit<ExecResponse, "$typeName" | "$unknown" | "stdout" | "stderr"> {
  /** Read as UTF-8. */
  stdout: string;
  stderr: string;
  /** The exact bytes. */
  raw: { stdout: Uint8Array; stderr: Uint8Array };
}

export type Event =
  | { type: "started"; process: Process }
  /** `text` never splits a character. `offset` is where `data` starts in its stream. */
  | { type: "stdout" | "stderr"; text: string; data: Uint8Array; offset: number }
  | { type: "result"; result: Result };

/** Converts a response to a result, and records its notices as the thread's latest. */
export function toResult(thread: ThreadRpc, response: ExecResponse): Result {
  thread.notices = response.notices;
  const { stdout, stderr } = response;
  return stringifiable({ ...response, stdout: text(stdout), stderr: text(stderr), raw: { stdout, stderr } });
}

/** Converts replies to events. A retry restarts the stream, so output that was already yielded is skipped. */
export async function* toEvents(thread: ThreadRpc, replies: AsyncIterable<ProcessEvent>): AsyncGenerator<Event, void> {
  // `end` is the offset after the last byte that was yielded.
  const newOutput = () => ({ end: 0, decoder: new TextDecoder("utf-8", { ignoreBOM: true }) });
  const outputs = { stdout: newOutput(), stderr: newOutput() };
  let hasStarted = false;
  for await (const { event } of replies) {
    if (event.case === "started" && !hasStarted) {
      hasStarted = true;
      yield { type: "started", process: new Process(thread, event.value.id) };
    } else if (event.case === "stdout" || event.case === "stderr") {
      const seen = outputs[event.case];
      const start = Number(event.value.offset);
      const offset = Math.max(start, seen.end);
      const data = event.value.data.subarray(offset - start);
      seen.end = offset + data.length;
      if (!data.length) continue;
      const decoded = seen.decoder.decode(data, { stream: true });
      yield stringifiable({ type: event.case, text: decoded, data, offset });
    } else if (event.case === "result") {
      // Output that ends inside a character leaves bytes in the decoder.
      for (const type of ["stdout", "stderr"] as const) {
        const rest = outputs[type].decoder.decode();
        if (rest) yield stringifiable({ type, text: rest, data: new Uint8Array(), offset: outputs[type].end });
      }
      yield { type: "result", result: toResult(thread, event.value) };
    }
  }
}

/** A command in a sandbox, running or recently ended. */
export class Process {
  readonly #thread: ThreadRpc;

  constructor(
    thread: ThreadRpc,
    readonly id: string,
  ) {
    this.#thread = thread;
  }

  async wait(options: Options<typeof WaitProcessRequestSchema, "processId"> = {}): Promise<Result> {
    const response = await this.#thread.call(waitProcess, { ...options, processId: this.id });
    return toResult(this.#thread, response);
  }

  /** Its output from the given offsets, and then its result. Leaving the loop leaves it running. */
  output(options: CallOptions & { stdoutOffset?: number; stderrOffset?: number } = {}): AsyncGenerator<Event, void> {
    const offsets = {
      stdoutOffset: BigInt(options.stdoutOffset ?? 0),
      stderrOffset: BigInt(options.stderrOffset ?? 0),
    };
    const request = { ...options, ...offsets, processId: this.id };
    const replies = this.#thread.stream(attachProcess, request, { repeatable: true });
    return toEvents(this.#thread, replies);
  }

  /** Writes to its stdin, which needs `openStdin` or `terminal`. */
  send(data: Data, options?: CallOptions): Promise<void> {
    return this.#control({ action: { case: "stdin", value: bytes(data) } }, options);
  }

  closeStdin(options?: CallOptions): Promise<void> {
    return this.#control({ action: { case: "closeStdin", value: true } }, options);
  }

  resize(rows: number, columns: number, options?: CallOptions): Promise<void> {
    return this.#control({ action: { case: "resize", value: { rows, columns } } }, options);
  }

  /** Sends a Linux signal, by number, to its process group. */
  signal(number: number, options?: CallOptions): Promise<void> {
    return this.#control({ action: { case: "signal", value: number } }, options);
  }

  /** Ends it and all that it started. */
  cancel(options?: CallOptions): Promise<void> {
    return this.#control({ action: { case: "cancel", value: true } }, options);
  }

  async #control(control: MessageInitShape<typeof ControlSchema>, options?: CallOptions) {
    await this.#thread.call(controlProcess, { ...options, processId: this.id, control });
  }
}
