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

import { Broken, Connection, type Request } from "./connection.js";
import {
  IncarnationChangedError,
  InvalidArgumentError,
  OutcomeUnknownError,
  ResourceExhaustedError,
  UnauthenticatedError,
  UnavailableError,
} from "./errors.js";
import { Credential, hasCredential, type Identity, resolve, type Settings } from "./settings.js";

export type Method<I extends DescMessage, O extends DescMessage> = DescMethod & { input: I; output: O };

/** The fields of a request, but for those that the SDK fills in and those in `Taken`. */
export type Fields<I extends DescMessage, Taken extends string = never> = Omit<
  Exclude<MessageInitShape<I>, { $typeName: string }>,
  "$typeName" | "$unknown" | "tenant" | "thread" | "options" | Taken
>;

export interface Delivery {
  signal?: AbortSignal;
  /** Whether the call is safe to make again when the first attempt may have arrived. */
  repeatable?: boolean;
}

type Input<I extends DescMessage> = MessageInitShape<I> | AsyncIterable<MessageInitShape<I>>;

/** An attempt that lasted this long had a working gateway, so its loss begins a new outage. */
const HEALTHY_MS = 5000;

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
        return fromBinary<O>(method.output, await this.#connection.unary(attempts.next()));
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
    let hasReplied = false;
    for (;;) {
      try {
        for await (const message of this.#connection.stream(attempts.next())) {
          hasReplied = true;
          yield fromBinary<O>(method.output, message);
        }
        return;
      } catch (error) {
        await attempts.recover(error, hasReplied);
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
      const page = await this.call(method, { ...input, pageToken }, { repeatable: true });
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
    const { signal, repeatable } = delivery;
    const path = `/${method.parent.typeName}/${method.name}`;
    const encode = (fields: MessageInitShape<I>) => serialize<I>(method.input, { tenant: this.#tenant, ...fields });
    const state = { authorization: "", began: 0, giveUpAt: 0, delay: 0, isSpent: false, mayHaveRun: false };
    // A stream of requests cannot be read twice.
    async function* encodeEach(parts: AsyncIterable<MessageInitShape<I>>) {
      state.isSpent = true;
      for await (const part of parts) yield encode(part);
    }
    const body = Symbol.asyncIterator in input ? encodeEach(input) : encode(input);

    const next = (): Request => {
      state.began = performance.now();
      state.authorization = this.#credential.header();
      return { path, authorization: state.authorization, body, signal };
    };
    const recover = async (error: unknown, hasReplied = false) => {
      signal?.throwIfAborted();
      const now = performance.now();
      const wasCut = hasReplied || (error instanceof Broken && error.wasSent);
      const isSafe = !state.isSpent && (repeatable === true || !wasCut);
      // Of a call that only reads, or that sets a value, the outcome needs no checking.
      state.mayHaveRun ||= wasCut && (!repeatable || "requestId" in input);
      if (error instanceof UnauthenticatedError && isSafe && this.#credential.header(0) !== state.authorization) return;
      if (!state.giveUpAt || (wasCut && now - state.began > HEALTHY_MS)) {
        [state.giveUpAt, state.delay] = [now + this.#retryForMs, 0];
      }
      if (!isSafe || !isPassing(error) || now >= state.giveUpAt) throw this.#explain(error, state.mayHaveRun);
      // The first retry is at once, as the usual cause is a connection that has just been replaced.
      await sleep(state.delay * (0.5 + Math.random()), undefined, { signal }).catch(() => signal?.throwIfAborted());
      state.delay = Math.min(2 * state.delay || 50, 1000);
    };
    return { next, recover };
  }

  #explain(error: unknown, mayHaveRun: boolean): unknown {
    if (!(error instanceof Broken || (mayHaveRun && isSilentOnEarlierAttempt(error)))) return error;
    const [gateway, options] = [`the gateway at ${this.#connection.url}`, { cause: error.cause ?? error }];
    if (!mayHaveRun)
      return new UnavailableError("UNAVAILABLE", `Cannot reach ${gateway}: ${error.message}`, {}, options);
    const message = `Lost ${gateway} during the call (${error.message}). Check what was done before repeating it.`;
    return new OutcomeUnknownError("OUTCOME_UNKNOWN", message, {}, options);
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

function isPassing(error: unknown): boolean {
  if (error instanceof Broken) {
    // Waiting mends neither a wrong certificate nor a missing CA file.
    const code = (error.cause as NodeJS.ErrnoException | undefined)?.code ?? "";
    return !/CERT|UNABLE_TO_VERIFY|ERR_SSL|ENOENT|EACCES|EISDIR/.test(code);
  }
  // The gateway has done its own waiting before it says that a session is not ready.
  return error instanceof UnavailableError && error.reason !== "SESSION_NOT_READY";
}

/** These say that the retry did nothing, which must not be taken for the outcome of the call. */
function isSilentOnEarlierAttempt(error: unknown): error is Error {
  const kinds = [UnavailableError, ResourceExhaustedError, UnauthenticatedError, IncarnationChangedError];
  return kinds.some((kind) => error instanceof kind);
}
