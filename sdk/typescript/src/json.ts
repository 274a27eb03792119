// JSON.stringify throws at a bigint, which is what the API's 64-bit fields are.

const isOpaque = (value: unknown) => typeof value === "bigint" || value instanceof Uint8Array;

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

/** Lets JSON.stringify take a value, and any object within it. */
export function stringifiable<T extends object>(value: T): T {
  let needsHelp = false;
  for (const field of Object.values(value) as unknown[]) {
    if (isOpaque(field)) needsHelp = true;
    else if (typeof field === "object" && field !== null) stringifiable(field);
  }
  return needsHelp ? Object.defineProperty(value, "toJSON", TO_JSON) : value;
}
