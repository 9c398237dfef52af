// A photograph with nothing but its pixels and which way is up. None is decoded, so no pixel changes.

import { Problem } from "../api.js";
import { joined, letters, numbers, utf8, viewOf, within } from "./bytes.js";
import { rules } from "./rules.js";

const [START_OF_SCAN, START_OF_TILE, END_OF_IMAGE] = [0xda, 0x90, 0xd9];
const [APP0, APP1, APP14, COMMENT, COMMENT_IN_JPEG_2000] = [0xe0, 0xe1, 0xee, 0xfe, 0x64];
// These say how the colours are stored: JFIF, JPEG-LS's transform, and Adobe's. What follows so many bytes does not.
const COLOUR_SEGMENTS = [[APP0, "JFIF\0", 12], [0xe8, "mrfx", 5], [APP14, "Adobe", 12]];
const TIFF = { width: 256, height: 257, compression: 259, strips: 273, orientation: 274, stripSizes: 279, tiles: 324, tileSizes: 325 };
const JPEG_IN_TIFF = 7;
const TIFF_TYPE_BYTES = [0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4];

export function barePicture(bytes, name) {
  const signature = letters(bytes, 0, 2);
  const bare = { "\xff\xd8": bareJpeg, "\x89P": barePng, RI: bareWebp, BM: bareBmp, II: bareTiff, MM: bareTiff };
  return bare[signature](bytes, name);
}

function bareJpeg(bytes) {
  const segments = [...segmentsOf(bytes)];
  const notes = segments.filter(({ marker }) => marker === APP1).map(({ content }) => content);
  const exif = orientationOnly(notes);
  // Previews and depth maps follow the end, with headers of their own.
  const end = segments.at(-1);
  if (end.marker !== END_OF_IMAGE) throw new RangeError("no end");
  const parts = [bytes.subarray(0, 2)];
  if (exif) parts.push(numbers(2, false, 0xff00 | APP1, 8 + exif.length), utf8("Exif\0\0"), exif);
  segments.forEach(blankSegment);
  return joined([...parts, bytes.subarray(2, end.start)]);
}

// Blanks, in place, the notes in the JPEG, JPEG-LS or JPEG 2000 stream of a DICOM frame or a TIFF's strip.
export function blankCodestream(bytes) {
  if (bytes[0] !== 0xff || ![0xd8, 0x4f].includes(bytes[1])) return;
  for (const segment of segmentsOf(bytes)) {
    if ([START_OF_SCAN, START_OF_TILE].includes(segment.marker)) return;
    blankSegment(segment);
  }
}

function blankSegment({ marker, content }) {
  if (marker >> 4 !== 0xe && ![COMMENT, COMMENT_IN_JPEG_2000].includes(marker)) return;
  const colours = COLOUR_SEGMENTS.find(([own, name]) => own === marker && letters(content, 0, name.length) === name);
  content.fill(0, colours?.[2] ?? 0);
}

function* segmentsOf(bytes) {
  for (let at = bytes.indexOf(0xff, 2); at >= 0 && at + 1 < bytes.length; at = bytes.indexOf(0xff, at)) {
    const marker = bytes[at + 1];
    // Padding, and what occurs within a scan's data.
    if (marker === 0xff || marker === 0 || marker >> 3 === 0xd0 >> 3) {
      at += 1;
      continue;
    }
    const start = at + 2;
    if (marker === END_OF_IMAGE) return yield { marker, start };
    at = start + viewOf(bytes).getUint16(start);
    yield { marker, start, content: bytes.subarray(start + 2, at) };
  }
}

function barePng(bytes) {
  const chunks = [];
  for (let at = 8; chunks.at(-1)?.type !== "IEND"; at += chunks.at(-1).whole.length) {
    const whole = within(bytes, at, 12 + viewOf(bytes).getUint32(at));
    chunks.push({ type: letters(whole, 4, 8), whole });
  }
  const notes = chunks.filter(({ type }) => ["eXIf", "iTXt"].includes(type)).map(({ whole }) => whole.subarray(8, -4));
  const exif = orientationOnly(notes);
  const parts = chunks.filter(({ type }) => rules.kept.png.includes(type)).map(({ whole }) => whole);
  if (exif) {
    const chunk = joined([utf8("eXIf"), exif]);
    // A PNG's checksum is gzip's, which ends with it and a length.
    const checksum = window.fflate.gzipSync(chunk).slice(-8, -4).reverse();
    parts.splice(1, 0, numbers(4, false, exif.length), chunk, checksum);
  }
  return joined([bytes.subarray(0, 8), ...parts]);
}

function bareWebp(bytes) {
  const chunks = [];
  for (let at = 12; at < 8 + viewOf(bytes).getUint32(4, true); at += chunks.at(-1).whole.length) {
    const length = viewOf(bytes).getUint32(at + 4, true);
    chunks.push({ type: letters(bytes, at, at + 4), whole: within(bytes, at, 8 + length + (length % 2)) });
  }
  const notes = chunks.filter(({ type }) => ["EXIF", "XMP "].includes(type)).map(({ whole }) => whole.subarray(8));
  const exif = orientationOnly(notes);
  const parts = chunks.filter(({ type }) => rules.kept.webp.includes(type)).map(({ whole }) => whole);
  if (exif) parts.push(utf8("EXIF"), numbers(4, true, exif.length), exif);
  // Its flags keep transparency and animation, and say whether EXIF follows.
  if (chunks[0].type === "VP8X") parts[0][8] = (parts[0][8] & 0x12) | (exif ? 0x08 : 0);
  const content = joined([utf8("WEBP"), ...parts]);
  return joined([utf8("RIFF"), numbers(4, true, content.length), content]);
}

// A BMP has no place for text but its colour profile, and whatever follows the size that it states.
function bareBmp(bytes) {
  const number = (at) => viewOf(bytes).getUint32(at, true);
  const hasProfile = number(14) === 124;
  if (hasProfile) bytes.fill(0, 14 + number(126), 14 + number(126) + number(130));
  return number(2) > number(10) ? bytes.subarray(0, number(2)) : bytes;
}

// What is kept stays where it was, in a file of zeros.
function bareTiff(bytes, name) {
  const page = tiffPage(bytes);
  const second = page.next ? tiffPage(bytes, page.next) : null;
  if ([TIFF.width, TIFF.height].every((tag) => second?.values(tag)[0] === page.values(tag)[0])) {
    throw new Problem({ cause: `${name} holds several pages.`, remedy: "Save the one to classify on its own." });
  }
  const bare = new Uint8Array(bytes.length);
  const keep = (start, length) => bare.set(within(bytes, start, length), start);
  keep(0, 8);
  const entries = page.entries.filter(({ tag }) => rules.kept.tiff.includes(tag));
  const directory = entries.map(({ at }) => within(bytes, at, 12));
  bare.set(joined([numbers(2, page.isLittleEndian, entries.length), ...directory]), page.at);
  for (const { start, length } of entries) if (length > 4) keep(start, length);
  const sizes = [...page.values(TIFF.stripSizes), ...page.values(TIFF.tileSizes)];
  const starts = [...page.values(TIFF.strips), ...page.values(TIFF.tiles)];
  if (!starts.length || starts.length !== sizes.length) throw new RangeError("no pixels");
  const isJpeg = page.values(TIFF.compression)[0] === JPEG_IN_TIFF;
  starts.forEach((start, index) => {
    if (isJpeg) blankCodestream(within(bytes, start, sizes[index]));
    keep(start, sizes[index]);
  });
  return bare;
}

function tiffPage(bytes, place) {
  const isLittleEndian = letters(bytes, 0, 2) === "II";
  const number = (size, at) => viewOf(bytes)[`getUint${8 * size}`](at, isLittleEndian);
  if (number(2, 2) !== 42) throw new TypeError("BigTIFF");
  const first = place ?? number(4, 4);
  const entries = Array.from({ length: number(2, first) }, (_, index) => {
    const at = first + 2 + 12 * index;
    const size = TIFF_TYPE_BYTES[number(2, at + 2)];
    const length = size * number(4, at + 4);
    return { tag: number(2, at), at, size, length, start: length > 4 ? number(4, at + 8) : at + 8 };
  });
  const values = (tag) => {
    const { start = 0, size = 1, length = 0 } = entries.find((entry) => entry.tag === tag) ?? {};
    within(bytes, start, length);
    return Array.from({ length: length / size }, (_, index) => number(size, start + size * index));
  };
  return { isLittleEndian, at: first, entries, values, next: number(4, first + 2 + 12 * entries.length) };
}

// New EXIF that says only which way is up, or null if the EXIF and XMP among `notes` do not.
function orientationOnly(notes) {
  const stated = notes.map(exifOrientation).find(Boolean) ?? notes.map(xmpOrientation).find(Boolean);
  if (!stated) return null;
  return joined([utf8("MM"), numbers(2, false, 42, 0, 8, 1, TIFF.orientation, 3, 0, 1, stated, 0, 0, 0)]);
}

function exifOrientation(note) {
  const start = letters(note, 0, 10).search(/II\*\0|MM\0\*/);
  return start < 0 ? null : tiffPage(note.subarray(start)).values(TIFF.orientation)[0];
}

function xmpOrientation(note) {
  return Number(letters(note).match(/tiff:Orientation(?:="|>)(\d)/)?.[1]);
}
