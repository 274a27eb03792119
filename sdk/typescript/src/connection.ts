// gRPC over node:http2. It is small because the API uses no compression and hardly any metadata.
//
// Why not @connectrpc/connect-node? Version 2.1.2 was compared with this on Node 20, against a loopback TLS server:
// - Speed. A small unary call took 630 µs of client CPU against 230 µs here, and 500 against 110 with 32 at once.
// - Its errors do not say whether the request was sent, which decides whether an append or a move may be retried.
// - It has no timeout for connecting, so a peer that accepts the connection and stays silent holds up every call.
// A custom session manager could fix the last two, but it would be much of this file again.

import { once } from "node:events";
import { readFileSync } from "node:fs";
import http2, { type ClientHttp2Session, type ClientHttp2Stream, type IncomingHttpHeaders } from "node:http2";
import { isIP } from "node:net";
import { unescape } from "node:querystring";
import tls from "node:tls";

import { errorFromStatus, ThimbleError } from "./errors.js";

const { NGHTTP2_CANCEL, NGHTTP2_REFUSED_STREAM } = http2.constants;
const CONNECT_TIMEOUT_MS = 10_000;
const PING_INTERVAL_MS = 10_000;
const MAX_UNANSWERED_PINGS = 2;
const STREAM_WINDOW_BYTES = 4 << 20;
const CONNECTION_WINDOW_BYTES = 4 * STREAM_WINDOW_BYTES;
const MAX_REPLY_BYTES = 64 << 20;
/** Each gRPC message is preceded by a compression flag of one byte and a length of four. */
const PREFIX_BYTES = 5;
const NOTICE_HEADER = "thimble-notice-bin";

/** The call got no answer from a gateway. Unless it `wasSent`, it certainly had no effect. */
export class ConnectionError extends Error {
  constructor(
    readonly wasSent: boolean,
    cause: unknown,
    /** Retrying will not help, as with an untrusted certificate or a missing CA file. */
    readonly isPermanent = false,
  ) {
    super(describeCause(cause), { cause });
  }
}

function describeCause(cause: unknown): string {
  if (!(cause instanceof Error)) return String(cause);
  // When every address of a host refuses, Node's error has a code and no message.
  return cause.message || String((cause as NodeJS.ErrnoException).code);
}

export interface Request {
  path: string;
  authorization: string;
  body: Uint8Array | AsyncIterable<Uint8Array>;
  signal?: AbortSignal;
  onNotices?: (notices: string[]) => void;
}

/** One HTTP/2 session at a time, made when needed. While idle, it does not keep the process alive. */
export class Connection {
  #session?: Promise<ClientHttp2Session>;
  readonly #openCalls = new Map<ClientHttp2Session, number>();

  constructor(
    readonly url: string,
    readonly caFile?: string,
  ) {}

  /** Makes a call that has one reply. Every command comes this way, so it avoids the cost of an async iterator. */
  async unary(request: Request): Promise<Uint8Array> {
    const call = await this.#start(request);
    const messages: Uint8Array[] = [];
    await new Promise((resolve) => {
      call.stream.on("data", (chunk: Buffer) => messages.push(...call.takeMessages(chunk)));
      call.stream.on("end", resolve).on("close", resolve);
    });
    call.cancel();
    call.throwIfFailed();
    if (!messages[0]) throw new ThimbleError("INTERNAL", "The gateway sent no reply.");
    return messages[0];
  }

  /** Makes a call that streams replies. A slow reader slows the sender, and leaving the loop cancels the call. */
  async *stream(request: Request): AsyncGenerator<Uint8Array, void> {
    const call = await this.#start(request);
    try {
      for await (const chunk of call.stream.iterator({ destroyOnReturn: false })) {
        yield* call.takeMessages(chunk as Buffer);
      }
    } catch {
      // `call` has recorded the same stream error, and `throwIfFailed` reports it.
    } finally {
      call.cancel();
    }
    call.throwIfFailed();
  }

  /** Closes the session once the calls under way have ended. A later call connects again. */
  close(): void {
    this.#session?.then((session) => session.close()).catch(() => undefined);
    this.#session = undefined;
  }

  async #start(request: Request): Promise<Call> {
    this.#session ??= this.#connect();
    const pending = this.#session;
    let session: ClientHttp2Session;
    let stream: ClientHttp2Stream;
    try {
      session = await pending;
      request.signal?.throwIfAborted();
      stream = session.request({
        ":method": "POST",
        ":path": request.path,
        "content-type": "application/grpc",
        te: "trailers",
        authorization: request.authorization,
      });
    } catch (error) {
      // Drop the failed session, unless another call has replaced it or this call was merely aborted.
      if (this.#session === pending && !request.signal?.aborted) this.close();
      throw error instanceof ConnectionError ? error : new ConnectionError(false, error);
    }
    this.#countCalls(session, 1);
    stream.on("close", () => this.#countCalls(session, -1));
    return new Call(stream, request);
  }

  /** A session keeps the process alive only while it has open calls. */
  #countCalls(session: ClientHttp2Session, change: number): void {
    const calls = (this.#openCalls.get(session) ?? 0) + change;
    if (calls) {
      this.#openCalls.set(session, calls);
      session.ref();
    } else {
      this.#openCalls.delete(session);
      session.unref();
    }
  }

  async #connect(): Promise<ClientHttp2Session> {
    const { hostname, port } = new URL(this.url);
    // A URL has brackets around an IPv6 address.
    const host = hostname.replace(/^\[|\]$/g, "");
    // The socket is made here because only it can say whether the certificate was at fault.
    const socket = tls.connect({
      host,
      port: Number(port || 443),
      servername: isIP(host) ? undefined : host,
      ca: this.#readCa(),
      ALPNProtocols: ["h2"],
    });
    const session = http2.connect(this.url, {
      createConnection: () => socket,
      settings: { initialWindowSize: STREAM_WINDOW_BYTES, enablePush: false },
      // The default of 10 MB would fail calls that are merely large or many.
      maxSessionMemory: 4096,
    });
    // Each call gets the error from its own stream. Without a listener here, Node would throw it.
    session.on("error", () => undefined);
    const timer = setTimeout(() => session.destroy(new Error("connecting timed out")), CONNECT_TIMEOUT_MS);
    try {
      await once(session, "connect");
    } catch (error) {
      throw new ConnectionError(false, error, Boolean(socket.authorizationError));
    } finally {
      clearTimeout(timer);
    }
    session.setLocalWindowSize(CONNECTION_WINDOW_BYTES);
    session.unref();
    startPinging(session);
    return session;
  }

  /** The CA file is read for each connection, because it may be rotated. */
  #readCa(): Buffer | undefined {
    try {
      return this.caFile === undefined ? undefined : readFileSync(this.caFile);
    } catch (error) {
      throw new ConnectionError(false, error, true);
    }
  }
}

/** A command may be silent for hours, so only pings can tell that the gateway's node has died. */
function startPinging(session: ClientHttp2Session): void {
  let unanswered = 0;
  const timer = setInterval(() => {
    if (session.closed || session.destroyed) {
      clearInterval(timer);
      return;
    }
    if (unanswered >= MAX_UNANSWERED_PINGS) {
      session.destroy(new Error("the gateway stopped answering"));
      return;
    }
    unanswered += 1;
    session.ping(() => {
      unanswered = 0;
    });
  }, PING_INTERVAL_MS).unref();
}

/** One HTTP/2 stream: sends the request, splits the reply into messages, and interprets the status. */
class Call {
  /** The response's headers, until its trailers replace them. */
  #headers?: IncomingHttpHeaders;
  #streamError?: unknown;
  /** A failure on this side, such as an abort. It takes precedence over the gateway's status. */
  #localFailure?: { error: unknown };
  #chunks: Buffer[] = [];
  #bufferedBytes = 0;
  /** How many buffered bytes complete the next prefix or message. */
  #neededBytes = PREFIX_BYTES;

  constructor(
    readonly stream: ClientHttp2Stream,
    { body, signal, onNotices }: Request,
  ) {
    stream.on("response", (headers) => {
      this.#headers = headers;
      // A status in the first headers means that the call was refused, and a refusal carries no notices.
      if (onNotices && !("grpc-status" in headers)) onNotices(parseNotices(headers));
    });
    stream.on("trailers", (trailers: IncomingHttpHeaders) => {
      this.#headers = trailers;
    });
    stream.on("error", (error: unknown) => {
      this.#streamError = error;
    });
    if (signal) {
      const abort = () => this.#fail(signal.reason);
      signal.addEventListener("abort", abort);
      stream.on("close", () => signal.removeEventListener("abort", abort));
    }
    if (body instanceof Uint8Array) stream.end(frame(body));
    else this.#send(body).catch((error: unknown) => this.#fail(error));
  }

  /** Buffers a chunk of the reply, and returns the messages that it completes. */
  takeMessages(chunk: Buffer): Buffer[] {
    this.#chunks.push(chunk);
    this.#bufferedBytes += chunk.length;
    if (this.#bufferedBytes < this.#neededBytes) return [];
    let rest = this.#chunks.length === 1 ? chunk : Buffer.concat(this.#chunks);
    const messages = [];
    for (;;) {
      const messageBytes = rest.length < PREFIX_BYTES ? 0 : rest.readUInt32BE(1);
      this.#neededBytes = PREFIX_BYTES + messageBytes;
      if (rest.length < this.#neededBytes) break;
      messages.push(rest.subarray(PREFIX_BYTES, this.#neededBytes));
      rest = rest.subarray(this.#neededBytes);
    }
    this.#chunks = rest.length ? [rest] : [];
    this.#bufferedBytes = rest.length;
    if (this.#neededBytes > MAX_REPLY_BYTES) {
      this.#fail(new ConnectionError(true, "the reply is too large, or is not gRPC"));
    }
    return messages;
  }

  /** Ends what is left of the call, such as an upload that was refused. */
  cancel(): void {
    if (this.stream.readableEnded && this.stream.writableFinished) return;
    this.stream.close(NGHTTP2_CANCEL);
    this.stream.destroy();
  }

  /** Throws unless the call ended with an OK status and no partial message. */
  throwIfFailed(): void {
    if (this.#localFailure) throw this.#localFailure.error;
    const header = (name: string) => String(this.#headers?.[name] ?? "");
    const code = header("grpc-status");
    if (code === "0" && this.stream.readableEnded && !this.#bufferedBytes) return;
    if (code === "" || code === "0") {
      const status = header(":status");
      const cause = status && status !== "200" ? `HTTP status ${status}` : "the connection closed";
      // HTTP/2 guarantees that a refused stream was not processed.
      const wasSent = this.stream.rstCode !== NGHTTP2_REFUSED_STREAM;
      throw new ConnectionError(wasSent, this.#streamError ?? cause);
    }
    const details = Buffer.from(header("grpc-status-details-bin"), "base64");
    const error = errorFromStatus(code, unescape(header("grpc-message")), details);
    // The gateway gives each of its errors a reason. A bare UNAVAILABLE is from a proxy that lost the gateway.
    throw error.reason === "UNAVAILABLE" ? new ConnectionError(true, error) : error;
  }

  #fail(error: unknown): void {
    this.#localFailure ??= { error };
    this.cancel();
  }

  async #send(messages: AsyncIterable<Uint8Array>): Promise<void> {
    for await (const message of messages) {
      if (!this.stream.writable) return;
      await new Promise((written) => this.stream.write(frame(message), written));
    }
    this.stream.end();
  }
}

/** Node joins the values of a repeated header with commas, which base64 lacks. */
function parseNotices(headers: IncomingHttpHeaders): string[] {
  const values = String(headers[NOTICE_HEADER] ?? "").split(",");
  return values.filter(Boolean).map((value) => Buffer.from(value, "base64").toString());
}

function frame(message: Uint8Array): Buffer {
  const framed = Buffer.allocUnsafe(PREFIX_BYTES + message.length);
  framed[0] = 0;
  framed.writeUInt32BE(message.length, 1);
  framed.set(message, PREFIX_BYTES);
  return framed;
}
