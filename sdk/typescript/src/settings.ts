import { existsSync, readFileSync } from "node:fs";

import { InvalidArgumentError, UnauthenticatedError } from "./errors.js";

/** What is left out comes from the environment, and then from the defaults for a pod. */
export interface Settings {
  /** The gateway's HOST:PORT. THIMBLE_ADDR */
  address?: string;
  /** The CA of the gateway's certificate. With none, Node's own are trusted. THIMBLE_CA_FILE */
  caFile?: string;
  /** An API key, or a service account's, OIDC or sub-agent's token. THIMBLE_TOKEN */
  token?: string;
  /** A file that holds the token, and may be replaced at any time. THIMBLE_TOKEN_FILE */
  tokenFile?: string;
  /** Needed only if the credential serves several tenants. THIMBLE_TENANT */
  tenant?: string;
  /** For how many seconds to retry a call in each outage of the gateway. 30 by default. */
  retryFor?: number;
}

/** The settings that say who is calling. */
export type Identity = Pick<Settings, "token" | "tokenFile" | "tenant">;

const POD_ADDRESS = "thimble-gateway.thimble-system.svc:443";
const POD_SECRETS = "/var/run/secrets/thimble";
const TOKEN_CACHE_MS = 1000;
const VISIBLE_ASCII = /^[!-~]+$/;

export const thimbleEnv = (name: string) => process.env[`THIMBLE_${name}`] || undefined;

/** The path of a file among the pod's secrets, if it exists. */
function mountedFile(name: string): string | undefined {
  const path = `${POD_SECRETS}/${name}`;
  return existsSync(path) ? path : undefined;
}

export const hasCredential = ({ token, tokenFile }: Identity) => token !== undefined || tokenFile !== undefined;

export function resolveSettings(given: Settings) {
  const address = given.address ?? thimbleEnv("ADDR") ?? POD_ADDRESS;
  const url = `https://${address.trim().replace(/^https:\/\//, "")}`;
  if (!URL.canParse(url) || new URL(url).pathname !== "/") {
    throw new InvalidArgumentError("INVALID_ARGUMENT", `The gateway's address must be HOST:PORT, not "${address}".`);
  }
  // A credential that was given, even an empty one, never falls back to the environment's, which may be stronger.
  const { token, tokenFile } = hasCredential(given)
    ? given
    : { token: thimbleEnv("TOKEN"), tokenFile: thimbleEnv("TOKEN_FILE") ?? mountedFile("token") };
  return {
    url,
    caFile: given.caFile ?? thimbleEnv("CA_FILE") ?? mountedFile("ca.crt"),
    credential: new Credential(token, tokenFile),
    tenant: given.tenant ?? thimbleEnv("TENANT") ?? "",
    retryFor: given.retryFor ?? 30,
  };
}

export class Credential {
  readonly #file?: string;
  #header = "";
  #readAt = -Infinity;

  constructor(token?: string, file?: string) {
    if (token === undefined && file !== undefined) this.#file = file;
    else this.#header = bearer(token ?? "");
  }

  /** The value of the authorization header, after reading the token file again. */
  freshHeader(): string {
    return this.header(0);
  }

  /** The value of the authorization header. A token file is read again once `maxAgeMs` have passed. */
  header(maxAgeMs = TOKEN_CACHE_MS): string {
    if (this.#file !== undefined && performance.now() - this.#readAt >= maxAgeMs) {
      try {
        this.#header = bearer(readFileSync(this.#file, "utf8"));
      } catch (cause) {
        // A file that is being replaced may be missing or empty for a moment.
        if (!this.#header) {
          throw new UnauthenticatedError("UNAUTHENTICATED", `Cannot read a token from ${this.#file}.`, {}, { cause });
        }
      }
      this.#readAt = performance.now();
    }
    return this.#header;
  }
}

function bearer(token: string): string {
  const trimmed = token.trim();
  if (VISIBLE_ASCII.test(trimmed)) return `Bearer ${trimmed}`;
  const problem = trimmed
    ? "The token has characters that no token has."
    : `Give a credential: set THIMBLE_TOKEN or THIMBLE_TOKEN_FILE, or mount a token at ${POD_SECRETS}/token.`;
  throw new UnauthenticatedError("UNAUTHENTICATED", problem);
}
