// JSON.stringify throws on a bigint, and the API's 64-bit fields are bigints.

const needsEncoding = (value: unknown) => typeof value === "bigint" || value instanceof Uint8Array;

/** As in protobuf's own JSON, a 64-bit number is decimal text, and bytes are base64. */
function toJSON(this: object): Record<string, unknown> {
  const plain = (value: unknown) => {
    if (typeof value === "bigint") return value.toString();
    return value instanceof Uint8Array ? Buffer.from(value).toString("base64") : value;
  };
  return Object.fromEntries(Object.entries(this).map(([name, value]) => [name, plain(value)]));
}

// Not enumerable, so that comparing and cloning do not see it.
const TO_JSON = { value: toJSON, configurable: true, writable: true };

/** Adds `toJSON`, in place, to each object within `value` that holds a bigint or bytes. */
export function stringifiable<T extends object>(value: T): T {
  let needsToJSON = false;
  for (const field of Object.values(value) as unknown[]) {
    if (needsEncoding(field)) needsToJSON = true;
    else if (typeof field === "object" && field !== null) stringifiable(field);
  }
  return needsToJSON ? Object.defineProperty(value, "toJSON", TO_JSON) : value;
}
