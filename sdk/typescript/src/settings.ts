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

/** Who calls, as opposed to where. */
export type Identity = Pick<Settings, "token" | "tokenFile" | "tenant">;

const POD_ADDRESS = "thimble-gateway.thimble-system.svc:443";
const POD_SECRETS = "/var/run/secrets/thimble";
const TOKEN_CACHE_MS = 1000;

export const variable = (name: string) => process.env[`THIMBLE_${name}`] || undefined;
const mounted = (name: string) => [`${POD_SECRETS}/${name}`].find((path) => existsSync(path));

export const hasCredential = ({ token, tokenFile }: Identity) => token !== undefined || tokenFile !== undefined;

export function resolve(given: Settings) {
  const address = given.address ?? variable("ADDR") ?? POD_ADDRESS;
  const url = `https://${address.trim().replace(/^https:\/\//, "")}`;
  if (!URL.canParse(url) || new URL(url).pathname !== "/") {
    throw new InvalidArgumentError("INVALID_ARGUMENT", `The gateway's address must be HOST:PORT, not "${address}".`);
  }
  // A credential that was given, even an empty one, never falls back to the environment's, which may be stronger.
  const { token, tokenFile } = hasCredential(given)
    ? given
    : { token: variable("TOKEN"), tokenFile: variable("TOKEN_FILE") ?? mounted("token") };
  return {
    url,
    caFile: given.caFile ?? variable("CA_FILE") ?? mounted("ca.crt"),
    credential: new Credential(token, tokenFile),
    tenant: given.tenant ?? variable("TENANT") ?? "",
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

  /** The value of the authorization header. */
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
  if (/^[!-~]+$/.test(token.trim())) return `Bearer ${token.trim()}`;
  const problem = token.trim()
    ? "The token has characters that no token has."
    : `Give a credential: set THIMBLE_TOKEN or THIMBLE_TOKEN_FILE, or mount a token at ${POD_SECRETS}/token.`;
  throw new UnauthenticatedError("UNAUTHENTICATED", problem);
}
