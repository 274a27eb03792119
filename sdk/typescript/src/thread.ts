import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";

import { IncarnationChangedError } from "./errors.js";
import { FileService } from "./gen/thimble/v1/files_pb.js";
import type { Delivery, Fields, Messages, Method, Rpc } from "./rpc.js";

/** What any call that acts in a sandbox may add. */
export interface CallOptions {
  /** Why the agent makes the call. Approvers and the audit trail see it. */
  intent?: string;
  /** If the policy asks, wait this many seconds for the decision. */
  approvalWait?: number;
  signal?: AbortSignal;
}

/** A request's own fields, but for those in `Taken`, together with the options of any call. */
export type Options<I extends DescMessage, Taken extends string = never> = Fields<I, Taken> & CallOptions;

export type Data = string | Uint8Array;

export const bytes = (data: Data) => (typeof data === "string" ? Buffer.from(data) : data);
export const text = (data: Uint8Array) => Buffer.from(data.buffer, data.byteOffset, data.length).toString();

/** Calls for one thread. They name the incarnation, so that a loss of files is reported, once. */
export class Thread {
  /** Those of the latest file call or command result. */
  notices: readonly string[] = [];

  constructor(
    readonly rpc: Rpc,
    readonly name: string,
    /** Undefined if any will do. */
    public incarnation?: string,
  ) {}

  /** `rest` is for a method that streams requests. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    options: Options<I>,
    rest?: Messages<I>,
  ): Promise<MessageShape<O>> {
    const request = this.#request(options);
    try {
      const input = Array.isArray(rest) ? [request, ...rest] : rest ? prepend(request, rest) : request;
      return await this.rpc.call(method, input, this.#delivery(method, options));
    } catch (error) {
      throw this.#note(error);
    }
  }

  async *stream<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    options: Options<I>,
    { repeatable = false } = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    try {
      yield* this.rpc.stream(method, this.#request(options), { ...this.#delivery(method, options), repeatable });
    } catch (error) {
      throw this.#note(error);
    }
  }

  /** Only file calls have their notices in headers. */
  #delivery(method: DescMethod, { signal }: CallOptions): Delivery {
    return method.parent === FileService ? { signal, onNotices: (notices) => (this.notices = notices) } : { signal };
  }

  #request<I extends DescMessage>(given: Options<I>): MessageInitShape<I> {
    const approvalWaitSeconds = Math.ceil(given.approvalWait ?? 0);
    const options = { incarnation: this.incarnation, intent: given.intent, approvalWaitSeconds };
    return { ...given, thread: this.name, options } as unknown as MessageInitShape<I>;
  }

  #note(error: unknown): unknown {
    if (error instanceof IncarnationChangedError) this.incarnation &&= error.metadata.incarnation ?? this.incarnation;
    return error;
  }
}

/** For a stream whose reader skips what it has seen, so that it can begin again. */
export const RESTARTING = { repeatable: true };

async function* prepend<T>(first: T, rest: AsyncIterable<T>): AsyncGenerator<T, void> {
  yield first;
  yield* rest;
}
