import { setTimeout as sleep } from "node:timers/promises";

import {
  create,
  type DescMessage,
  type DescMethod,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";

import { Connection, type Request } from "./connection.js";
import { InvalidArgumentError, UnauthenticatedError } from "./errors.js";
import { stringifiable } from "./json.js";
import { Attempts, type IdempotenceFields } from "./retry.js";
import { Credential, hasCredential, type Identity, resolveSettings, type Settings } from "./settings.js";

export type Method<I extends DescMessage, O extends DescMessage> = DescMethod & { input: I; output: O };

/** The fields of a request, except those that the SDK fills in and those in `Omitted`. */
export type Fields<I extends DescMessage, Omitted extends string = never> = Omit<
  Exclude<MessageInitShape<I>, { $typeName: string }>,
  "$typeName" | "$unknown" | "tenant" | "thread" | "options" | Omitted
>;

export interface RpcOptions {
  signal?: AbortSignal;
  /** Declares the call safe to retry. A stream is then also restarted after it has given replies. */
  repeatable?: boolean;
  /** Receives the notices in the response headers of a file call. */
  onNotices?: (notices: string[]) => void;
}

/** Several messages are for a method that streams requests. Only an array of them can be sent again. */
type Input<I extends DescMessage> = MessageInitShape<I> | Messages<I>;
export type Messages<I extends DescMessage> = MessageInitShape<I>[] | AsyncIterable<MessageInitShape<I>>;

/** Calls any method of the API, with the credential, the tenant, typed errors and retries. */
export class Rpc {
  readonly #connection: Connection;
  readonly #credential: Credential;
  readonly #tenant: string;
  readonly #retryForMs: number;

  constructor(settings: Settings, parent?: Rpc) {
    if (parent) {
      this.#connection = parent.#connection;
      this.#credential = hasCredential(settings)
        ? new Credential(settings.token, settings.tokenFile)
        : parent.#credential;
      this.#tenant = settings.tenant ?? parent.#tenant;
      this.#retryForMs = parent.#retryForMs;
      return;
    }
    const { url, caFile, credential, tenant, retryFor } = resolveSettings(settings);
    this.#connection = new Connection(url, caFile);
    this.#credential = credential;
    this.#tenant = tenant;
    this.#retryForMs = retryFor * 1000;
  }

  /** Calls a method that has one reply. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    input: Input<I>,
    options: RpcOptions = {},
  ): Promise<MessageShape<O>> {
    const attempts = this.#attempts(method, input, options);
    for (;;) {
      try {
        const message = await this.#connection.unary(attempts.next());
        return stringifiable(fromBinary<O>(method.output, message));
      } catch (error) {
        await attempts.recover(error);
      }
    }
  }

  /** Calls a method that streams replies. If it is `repeatable`, a retry gives them again from the start. */
  async *stream<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    input: Input<I>,
    options: RpcOptions = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    const attempts = this.#attempts(method, input, options);
    for (;;) {
      try {
        for await (const message of this.#connection.stream(attempts.next())) {
          attempts.replied();
          yield stringifiable(fromBinary<O>(method.output, message));
        }
        return;
      } catch (error) {
        await attempts.recover(error);
      }
    }
  }

  /** Every item of a listing that comes in pages. */
  async all<I extends DescMessage, O extends DescMessage, T>(
    method: Method<I, O>,
    input: MessageInitShape<I>,
    items: (page: MessageShape<O>) => T[],
  ): Promise<T[]> {
    const found: T[] = [];
    let pageToken = "";
    do {
      const page = await this.call(method, { ...input, pageToken });
      found.push(...items(page));
      pageToken = "nextPageToken" in page ? String(page.nextPageToken) : "";
    } while (pageToken);
    return found;
  }

  /** Another credential or tenant on the same connection. */
  using(identity: Identity): Rpc {
    return new Rpc(identity, this);
  }

  close(): void {
    this.#connection.close();
  }

  /**
   * Drives the attempts at one call. `next` builds the request of an attempt. After a failure, `recover` returns when
   * the next attempt is due, or throws the error that the caller gets.
   */
  #attempts<I extends DescMessage>(method: Method<I, DescMessage>, input: Input<I>, options: RpcOptions) {
    const { signal, repeatable = false, onNotices } = options;
    const path = `/${method.parent.typeName}/${method.name}`;
    const encode = (fields: MessageInitShape<I>) => serialize<I>(method.input, { tenant: this.#tenant, ...fields });
    // An async iterable can be read only once.
    const isOneShot = Symbol.asyncIterator in input;
    const first = (Array.isArray(input) ? input[0] : input) as IdempotenceFields | undefined;
    const attempts = new Attempts(method.name, isOneShot ? undefined : first, this.#retryForMs, repeatable);
    async function* encodeEach(parts: Messages<I>) {
      if (isOneShot) attempts.markRequestsConsumed();
      for await (const part of parts) yield encode(part);
    }
    const singleMessage = isOneShot || Array.isArray(input) ? undefined : encode(input);
    let authorization = "";

    const next = (): Request => {
      attempts.begin();
      authorization = this.#credential.header();
      const body = singleMessage ?? encodeEach(input as Messages<I>);
      return { path, authorization, body, signal, onNotices };
    };
    const recover = async (error: unknown) => {
      signal?.throwIfAborted();
      if (error instanceof UnauthenticatedError && attempts.canResend) {
        // The cached token may be stale. If its file now holds another, retry at once.
        const hasNewToken = this.#credential.freshHeader() !== authorization;
        if (hasNewToken) return;
      }
      const pauseMs = attempts.pauseAfter(error);
      if (pauseMs === undefined) throw attempts.finalError(error, this.#connection.url);
      // On an abort, throw the signal's own reason in place of the timer's AbortError.
      await sleep(pauseMs, undefined, { signal }).catch(() => signal?.throwIfAborted());
    };
    return { next, recover, replied: () => attempts.replied() };
  }
}

/** Encodes a request. A caller in plain JavaScript can give a field any shape, which is an InvalidArgumentError. */
function serialize<I extends DescMessage>(schema: I, fields: MessageInitShape<I>): Uint8Array {
  try {
    return toBinary(schema, create(schema, fields));
  } catch (cause) {
    const message = `A field does not have the shape that ${schema.typeName} gives it: ${String(cause)}`;
    throw new InvalidArgumentError("INVALID_ARGUMENT", message, {}, { cause });
  }
}
