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
import { Attempts, type Conditions } from "./retry.js";
import { Credential, hasCredential, type Identity, resolve, type Settings } from "./settings.js";

export type Method<I extends DescMessage, O extends DescMessage> = DescMethod & { input: I; output: O };

/** The fields of a request, but for those that the SDK fills in and those in `Taken`. */
export type Fields<I extends DescMessage, Taken extends string = never> = Omit<
  Exclude<MessageInitShape<I>, { $typeName: string }>,
  "$typeName" | "$unknown" | "tenant" | "thread" | "options" | Taken
>;

export interface Delivery {
  signal?: AbortSignal;
  /** Vouches for a call that the SDK does not know to be idempotent, or lets a stream begin again after a reply. */
  repeatable?: boolean;
  /** Is given the notices of a file call. */
  onNotices?: (notices: string[]) => void;
}

/** Several messages are for a method that streams requests. Only an array of them can be sent again. */
type Input<I extends DescMessage> = MessageInitShape<I> | Messages<I>;
export type Messages<I extends DescMessage> = MessageInitShape<I>[] | AsyncIterable<MessageInitShape<I>>;

/** Any method of the API, with the credential, the tenant, typed errors and retries. */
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
    const { url, caFile, credential, tenant, retryFor } = resolve(settings);
    this.#connection = new Connection(url, caFile);
    this.#credential = credential;
    this.#tenant = tenant;
    this.#retryForMs = retryFor * 1000;
  }

  /** Calls a method that has one reply. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    input: Input<I>,
    delivery: Delivery = {},
  ): Promise<MessageShape<O>> {
    const attempts = this.#attempts(method, input, delivery);
    for (;;) {
      try {
        return stringifiable(fromBinary<O>(method.output, await this.#connection.unary(attempts.next())));
      } catch (error) {
        await attempts.recover(error);
      }
    }
  }

  /** Calls a method that streams replies. If it is `repeatable`, they may begin again. */
  async *stream<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    input: Input<I>,
    delivery: Delivery = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    const attempts = this.#attempts(method, input, delivery);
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

  /** The attempts at one call. `recover` returns when another is due, and otherwise throws what the caller gets. */
  #attempts<I extends DescMessage>(method: Method<I, DescMessage>, input: Input<I>, delivery: Delivery) {
    const { signal, repeatable = false, onNotices } = delivery;
    const path = `/${method.parent.typeName}/${method.name}`;
    const encode = (fields: MessageInitShape<I>) => serialize<I>(method.input, { tenant: this.#tenant, ...fields });
    const isOneShot = Symbol.asyncIterator in input;
    const first: unknown = Array.isArray(input) ? input[0] : input;
    const attempts = new Attempts(
      method.name,
      isOneShot ? undefined : (first as Conditions),
      this.#retryForMs,
      repeatable,
    );
    async function* encodeEach(parts: Messages<I>) {
      if (isOneShot) attempts.spend();
      for await (const part of parts) yield encode(part);
    }
    const single = isOneShot || Array.isArray(input) ? undefined : encode(input);
    let authorization = "";

    const next = (): Request => {
      attempts.begin();
      authorization = this.#credential.header();
      return { path, authorization, body: single ?? encodeEach(input as Messages<I>), signal, onNotices };
    };
    const recover = async (error: unknown) => {
      signal?.throwIfAborted();
      const isRefused = error instanceof UnauthenticatedError && attempts.isUntouched;
      // The token was only stale in the cache, and its file has a new one.
      if (isRefused && this.#credential.header(0) !== authorization) return;
      const pauseMs = attempts.pauseAfter(error);
      if (pauseMs === undefined) throw attempts.explain(error, this.#connection.url);
      await sleep(pauseMs, undefined, { signal }).catch(() => signal?.throwIfAborted());
    };
    return { next, recover, replied: () => attempts.replied() };
  }
}

/** Plain JavaScript can give a field any shape. */
function serialize<I extends DescMessage>(schema: I, fields: MessageInitShape<I>): Uint8Array {
  try {
    return toBinary(schema, create(schema, fields));
  } catch (cause) {
    const message = `A field does not have the shape that ${schema.typeName} gives it: ${String(cause)}`;
    throw new InvalidArgumentError("INVALID_ARGUMENT", message, {}, { cause });
  }
}
