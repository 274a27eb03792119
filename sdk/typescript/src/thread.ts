import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";

import { IncarnationChangedError } from "./errors.js";
import { FileService } from "./gen/thimble/v1/files_pb.js";
import type { RpcOptions, Fields, Messages, Method, Rpc } from "./rpc.js";

/** What any call that acts in a sandbox may add. */
export interface CallOptions {
  /** Why the agent makes the call. Approvers and the audit trail see it. */
  intent?: string;
  /** If the policy asks, wait this many seconds for the decision. */
  approvalWait?: number;
  signal?: AbortSignal;
}

/** A request's own fields, except those in `Omitted`, together with the options of any call. */
export type Options<I extends DescMessage, Omitted extends string = never> = Fields<I, Omitted> & CallOptions;

export type Data = string | Uint8Array;

export const bytes = (data: Data) => (typeof data === "string" ? Buffer.from(data) : data);
export const text = (data: Uint8Array) => Buffer.from(data.buffer, data.byteOffset, data.length).toString();

/**
 * Makes the calls of one thread. Each names the incarnation that it expects, an id that changes when the sandbox loses
 * files. So the first call after a loss fails, and the later ones expect the new incarnation.
 */
export class ThreadRpc {
  /** The notices of the latest file call or command result. */
  notices: readonly string[] = [];

  constructor(
    readonly rpc: Rpc,
    readonly name: string,
    /** Undefined turns the check off. */
    public incarnation?: string,
  ) {}

  /** For a method that streams requests, `rest` holds the messages after the first. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    options: Options<I>,
    rest?: Messages<I>,
  ): Promise<MessageShape<O>> {
    const request = this.#request(options);
    try {
      const input = rest ? prepend(request, rest) : request;
      return await this.rpc.call(method, input, this.#rpcOptions(method, options));
    } catch (error) {
      this.#adoptNewIncarnation(error);
      throw error;
    }
  }

  async *stream<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    options: Options<I>,
    { repeatable = false } = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    try {
      const rpcOptions = { ...this.#rpcOptions(method, options), repeatable };
      yield* this.rpc.stream(method, this.#request(options), rpcOptions);
    } catch (error) {
      this.#adoptNewIncarnation(error);
      throw error;
    }
  }

  /** Only file calls have their notices in headers. */
  #rpcOptions(method: DescMethod, { signal }: CallOptions): RpcOptions {
    if (method.parent !== FileService) return { signal };
    const onNotices = (notices: string[]) => {
      this.notices = notices;
    };
    return { signal, onNotices };
  }

  #request<I extends DescMessage>(given: Options<I>): MessageInitShape<I> {
    const approvalWaitSeconds = Math.ceil(given.approvalWait ?? 0);
    const options = { incarnation: this.incarnation, intent: given.intent, approvalWaitSeconds };
    return { ...given, thread: this.name, options } as unknown as MessageInitShape<I>;
  }

  #adoptNewIncarnation(error: unknown): void {
    if (error instanceof IncarnationChangedError && this.incarnation) {
      this.incarnation = error.metadata.incarnation ?? this.incarnation;
    }
  }
}

/** An array stays an array, so that a retry can send it again. */
function prepend<T>(first: T, rest: T[] | AsyncIterable<T>): T[] | AsyncIterable<T> {
  return Array.isArray(rest) ? [first, ...rest] : prependToStream(first, rest);
}

async function* prependToStream<T>(first: T, rest: AsyncIterable<T>): AsyncGenerator<T, void> {
  yield first;
  yield* rest;
}
