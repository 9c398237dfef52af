// Small tools for the content of files.

import { Problem } from "../api.js";
import { rules } from "./rules.js";

const CHUNK_BYTES = 1 << 18;

export const utf8 = (text) => new TextEncoder().encode(text);
export const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

// One letter for each byte, so that a pattern can match them.
export function letters(bytes, start = 0, end = bytes.length) {
  return Array.from(bytes.subarray(start, end), (byte) => String.fromCharCode(byte)).join("");
}

// The bytes of some unsigned numbers of `size` bytes each.
export function numbers(size, isLittleEndian, ...values) {
  const bytes = new Uint8Array(size * values.length);
  values.forEach((value, index) => viewOf(bytes)[`setUint${8 * size}`](size * index, value, isLittleEndian));
  return bytes;
}

// Unlike subarray, this does not cut short what a false length asks for.
export function within(bytes, start, length) {
  if (start + length > bytes.length) throw new RangeError("past the end");
  return bytes.subarray(start, start + length);
}

export function joined(parts) {
  const whole = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  let start = 0;
  for (const part of parts) {
    whole.set(part, start);
    start += part.length;
  }
  return whole;
}

// `Unpacker` is one of fflate's streams. It ends once it has `enough` bytes.
export function unpacked(Unpacker, bytes, enough = Infinity) {
  const parts = [];
  let size = 0;
  const unpacker = new Unpacker((part) => {
    parts.push(part);
    size += part.length;
    requireSize(size);
  });
  for (let start = 0; start < bytes.length && size < enough; start += CHUNK_BYTES) {
    const end = start + CHUNK_BYTES;
    unpacker.push(bytes.subarray(start, end), enough === Infinity && end >= bytes.length);
  }
  return joined(parts);
}

export function requireSize(size) {
  if (size < rules.maxBytes) return;
  const cause = `This unpacks to over ${rules.maxBytes / 2 ** 30} GiB.`;
  throw new Problem({ cause, remedy: "Choose only the scan that is needed." });
}
