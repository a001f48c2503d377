/** Text and bytes are stored as they are, and the rest as JSON, as every Tallybox client does. */

export interface Codec<T> {
  encode(value: T): Buffer;
  /** Throws if the bytes are not a `T`. */
  decode(stored: Buffer): T;
}

const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export const bytes: Codec<Buffer> = { encode: (value) => value, decode: (stored) => stored };

export const text: Codec<string> = {
  encode: (value) => Buffer.from(value),
  decode: (stored) => utf8.decode(stored),
};

/** `check`, such as a schema's `parse`, throws on what is not a `T`, and that then reads as a miss. */
export function json<T>(check = (parsed: unknown) => parsed as T): Codec<T> {
  return {
    encode(value) {
      if (value === undefined) throw new TypeError("JSON cannot hold undefined; use null");
      return Buffer.from(JSON.stringify(value));
    },
    decode: (stored) => check(JSON.parse(utf8.decode(stored))),
  };
}
