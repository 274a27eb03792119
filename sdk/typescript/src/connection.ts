// gRPC over node:http2. It is this small because the API uses no compression, and hardly any metadata.

import { once } from "node:events";
import { readFileSync } from "node:fs";
import http2, { type ClientHttp2Session, type ClientHttp2Stream, type IncomingHttpHeaders } from "node:http2";
import { isIP } from "node:net";
import { unescape } from "node:querystring";
import tls from "node:tls";

import { refusal, ThimbleError } from "./errors.js";

const { NGHTTP2_CANCEL, NGHTTP2_REFUSED_STREAM } = http2.constants;
const CONNECT_TIMEOUT_MS = 10_000;
const PING_INTERVAL_MS = 10_000;
const WINDOW_BYTES = 4 << 20;
const MAX_REPLY_BYTES = 64 << 20;
const PREFIX_BYTES = 5;
const NOTICE_HEADER = "thimble-notice-bin";

/** The call got no answer from a gateway. Unless it `wasSent`, it certainly had no effect. */
export class Broken extends Error {
  constructor(
    readonly wasSent: boolean,
    cause: unknown,
    /** Waiting mends neither a wrong certificate nor a missing CA file. */
    readonly isPermanent = false,
  ) {
    super(cause instanceof Error ? cause.message || String((cause as NodeJS.ErrnoException).code) : String(cause), {
      cause,
    });
  }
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
  readonly #calls = new Map<ClientHttp2Session, number>();

  constructor(
    readonly url: string,
    readonly caFile?: string,
  ) {}

  /** Without the cost of an async iterator, as every command comes this way. */
  async unary(request: Request): Promise<Uint8Array> {
    const call = await this.#start(request);
    const messages: Uint8Array[] = [];
    await new Promise((resolve) => {
      call.stream.on("data", (chunk: Buffer) => messages.push(...call.split(chunk)));
      call.stream.on("end", resolve).on("close", resolve);
    });
    call.cancel();
    call.check();
    if (!messages[0]) throw new ThimbleError("INTERNAL", "The gateway sent no reply.");
    return messages[0];
  }

  /** A slow reader slows the sender, and leaving the loop cancels the call. */
  async *stream(request: Request): AsyncGenerator<Uint8Array, void> {
    const call = await this.#start(request);
    try {
      for await (const chunk of call.stream.iterator({ destroyOnReturn: false })) yield* call.split(chunk as Buffer);
    } catch {
      // The call has heard of the same failure, and knows what it means.
    } finally {
      call.cancel();
    }
    call.check();
  }

  /** Calls under way go on. A later call connects again. */
  close(): void {
    this.#session?.then((session) => session.close()).catch(() => undefined);
    this.#session = undefined;
  }

  async #start(request: Request): Promise<Call> {
    const pending = (this.#session ??= this.#connect());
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
      if (this.#session === pending && !request.signal?.aborted) this.close();
      throw error instanceof Broken ? error : new Broken(false, error);
    }
    this.#count(session, 1);
    stream.on("close", () => this.#count(session, -1));
    return new Call(stream, request);
  }

  #count(session: ClientHttp2Session, change: number): void {
    const calls = (this.#calls.get(session) ?? 0) + change;
    if (calls) {
      this.#calls.set(session, calls);
      session.ref();
    } else {
      this.#calls.delete(session);
      session.unref();
    }
  }

  async #connect(): Promise<ClientHttp2Session> {
    const { hostname, port } = new URL(this.url);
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
      settings: { initialWindowSize: WINDOW_BYTES, enablePush: false },
      // The default of 10 MB would fail calls that are merely large or many.
      maxSessionMemory: 4096,
    });
    // Each call hears of a failure through its own stream.
    session.on("error", () => undefined);
    const timer = setTimeout(() => session.destroy(new Error("connecting timed out")), CONNECT_TIMEOUT_MS);
    try {
      await once(session, "connect");
    } catch (error) {
      throw new Broken(false, error, Boolean(socket.authorizationError));
    } finally {
      clearTimeout(timer);
    }
    session.setLocalWindowSize(4 * WINDOW_BYTES);
    session.unref();
    watch(session);
    return session;
  }

  /** Read for each connection, as the CA rotates too. */
  #readCa(): Buffer | undefined {
    try {
      return this.caFile === undefined ? undefined : readFileSync(this.caFile);
    } catch (error) {
      throw new Broken(false, error, true);
    }
  }
}

/** A command may be silent for hours, so only pings can tell that the gateway's node has died. */
function watch(session: ClientHttp2Session): void {
  let unanswered = 0;
  const timer = setInterval(() => {
    if (session.closed || session.destroyed) clearInterval(timer);
    else if (++unanswered > 2) session.destroy(new Error("the gateway stopped answering"));
    else session.ping(() => (unanswered = 0));
  }, PING_INTERVAL_MS).unref();
}

class Call {
  #headers?: IncomingHttpHeaders;
  #streamError?: unknown;
  /** A failure on this side, which comes before whatever the gateway says. */
  #failure?: { error: unknown };
  #chunks: Buffer[] = [];
  #buffered = 0;
  #needed = PREFIX_BYTES;

  constructor(
    readonly stream: ClientHttp2Stream,
    { body, signal, onNotices }: Request,
  ) {
    const keep = (headers: IncomingHttpHeaders) => (this.#headers = headers);
    stream.on("response", keep).on("trailers", keep);
    // A refusal comes as headers that hold the status.
    if (onNotices) stream.on("response", (headers) => "grpc-status" in headers || onNotices(notices(headers)));
    stream.on("error", (error: unknown) => (this.#streamError = error));
    if (signal) {
      const abort = () => this.#fail(signal.reason);
      signal.addEventListener("abort", abort);
      stream.on("close", () => signal.removeEventListener("abort", abort));
    }
    if (body instanceof Uint8Array) stream.end(frame(body));
    else this.#send(body).catch((error: unknown) => this.#fail(error));
  }

  /** The messages that a chunk completes. */
  split(chunk: Buffer): Buffer[] {
    this.#chunks.push(chunk);
    this.#buffered += chunk.length;
    if (this.#buffered < this.#needed) return [];
    let rest = this.#chunks.length === 1 ? chunk : Buffer.concat(this.#chunks);
    const messages = [];
    for (;;) {
      this.#needed = PREFIX_BYTES + (rest.length < PREFIX_BYTES ? 0 : rest.readUInt32BE(1));
      if (rest.length < this.#needed) break;
      messages.push(rest.subarray(PREFIX_BYTES, this.#needed));
      rest = rest.subarray(this.#needed);
    }
    this.#chunks = rest.length ? [rest] : [];
    this.#buffered = rest.length;
    if (this.#needed > MAX_REPLY_BYTES) this.#fail(new Broken(true, "the reply is too large, or is not gRPC"));
    return messages;
  }

  /** Ends what is left of the call, such as an upload that was refused. */
  cancel(): void {
    if (this.stream.readableEnded && this.stream.writableFinished) return;
    this.stream.close(NGHTTP2_CANCEL);
    this.stream.destroy();
  }

  /** Throws unless the call has ended well. */
  check(): void {
    if (this.#failure) throw this.#failure.error;
    const header = (name: string) => String(this.#headers?.[name] ?? "");
    const code = header("grpc-status");
    if (code === "0" && this.stream.readableEnded && !this.#buffered) return;
    if (code === "" || code === "0") {
      const status = header(":status");
      const cause = status && status !== "200" ? `HTTP status ${status}` : "the connection closed";
      throw new Broken(this.stream.rstCode !== NGHTTP2_REFUSED_STREAM, this.#streamError ?? cause);
    }
    const details = Buffer.from(header("grpc-status-details-bin"), "base64");
    const error = refusal(code, unescape(header("grpc-message")), details);
    // With no reason, this is a proxy's word that it lost the gateway.
    throw error.reason === "UNAVAILABLE" ? new Broken(true, error) : error;
  }

  #fail(error: unknown): void {
    this.#failure ??= { error };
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
function notices(headers: IncomingHttpHeaders): string[] {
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
