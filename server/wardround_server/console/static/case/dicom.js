// Reads a DICOM file into a list of elements, and writes such a list. dicom-parser does the parsing.
//
// An element is {tag, vr} with `bytes`, with `items` that are lists of elements, or with the `fragments` of pixels.

import { joined, letters, numbers, unpacked, utf8, within } from "./bytes.js";
import { rules } from "./rules.js";

const { dicomParser, fflate } = window;
const { convertBytes } = window["dicom-character-set"];

const IMPLICIT = "1.2.840.10008.1.2";
const EXPLICIT = "1.2.840.10008.1.2.1";
const DEFLATED = "1.2.840.10008.1.2.1.99";
const BIG_ENDIAN = "1.2.840.10008.1.2.2";
const LONG_TYPES = ["OB", "OD", "OF", "OL", "OW", "SQ", "UC", "UN", "UR", "UT"];
const UNDEFINED_LENGTH = 0xffffffff;
const [ITEM, END_OF_ITEM, END_OF_SEQUENCE] = ["xfffee000", "xfffee00d", "xfffee0dd"];
const PREAMBLE = joined([new Uint8Array(128), utf8("DICM")]);
const SYNTAX = "x00020010";
const CHARACTER_SET = "x00080005";

// The parser is older than the types of 64 bits, which are laid out as OB is.
const { readFixedString } = dicomParser.ByteStream.prototype;
dicomParser.ByteStream.prototype.readFixedString = function (length) {
  return readFixedString.call(this, length).replace(/^[OSU]V$/, "OB");
};

export class DicomFile {
  constructor(content) {
    // Old archives drop the preamble, and some drop the whole meta header.
    const hasOnlyMeta = letters(content, 128, 132) !== "DICM" && content[0] === 2;
    const bytes = hasOnlyMeta ? joined([PREAMBLE, content]) : content;
    const options = {
      TransferSyntaxUID: /[A-Z]{2}/.test(letters(bytes, 4, 6)) ? EXPLICIT : IMPLICIT,
      vrCallback: (tag) => rules.kept.dicom.copied[tag],
      inflater: (whole, start) => unpacked(fflate.Inflate, whole.subarray(start)),
    };
    const meta = dicomParser.readPart10Header(bytes, options);
    const syntax = meta.elements[SYNTAX].Value ?? meta.string(SYNTAX);
    this.syntax = syntax === DEFLATED ? EXPLICIT : syntax;
    this.head = bytes.subarray(0, meta.position ?? 0);
    this.elements = elementsOf(dicomParser.parseDicom(bytes, options)).filter(({ tag }) => !tag.startsWith("x0002"));
    this.characterSet = this.has(CHARACTER_SET) ? plainText(this.find(CHARACTER_SET)) : undefined;
  }

  find(tag) {
    return this.elements.find((element) => element.tag === tag);
  }

  has(tag) {
    return this.find(tag) !== undefined;
  }

  text(tag) {
    return this.has(tag) ? this.textOf(this.find(tag)) : "";
  }

  textOf({ tag, bytes }) {
    return trimmed(convertBytes(this.characterSet, bytes, { vr: rules.identity[tag] ?? "LO" }));
  }
}

const trimmed = (text) => text.replaceAll("\0", "").trim();
export const plainText = ({ bytes }) => trimmed(letters(bytes));

function elementsOf({ elements, byteArray }) {
  return Object.values(elements)
    .filter(({ tag }) => !tag.startsWith("xfffe"))
    .map(({ tag, vr, items, fragments, basicOffsetTable, dataOffset, length }) => {
      if (items) return { tag, vr, items: items.map((item) => elementsOf(item.dataSet)) };
      if (tag.startsWith("x0002")) return { tag };
      if (!fragments) return { tag, vr, bytes: within(byteArray, dataOffset, length) };
      const pixels = fragments.map((fragment) => within(byteArray, fragment.position, fragment.length));
      return { tag, vr, fragments: [numbers(4, true, ...basicOffsetTable), ...pixels] };
    });
}

export function withText({ tag, vr }, text) {
  const bytes = utf8(text);
  const padding = vr === "UI" ? "\0" : " ";
  return { tag, vr, bytes: bytes.length % 2 ? utf8(text + padding) : bytes };
}

// What precedes the elements of a file, with nothing in it but their `syntax`.
export function bareHead(syntax) {
  return dicomBytes(PREAMBLE, [withText({ tag: SYNTAX, vr: "UI" }, syntax)], EXPLICIT);
}

export function dicomBytes(head, elements, syntax) {
  return joined([head, ...encoded(elements, syntax)]);
}

function* encoded(elements, syntax) {
  for (const { tag, vr, bytes, items, fragments } of elements.toSorted((one, other) => (one.tag < other.tag ? -1 : 1))) {
    yield* start(tag, syntax === IMPLICIT ? null : vr, bytes?.length ?? UNDEFINED_LENGTH, syntax);
    if (bytes) {
      yield bytes;
      continue;
    }
    for (const fragment of fragments ?? []) yield* [...start(ITEM, null, fragment.length, syntax), fragment];
    for (const item of items ?? []) {
      yield* start(ITEM, null, UNDEFINED_LENGTH, syntax);
      yield* encoded(item, vr === "UN" ? IMPLICIT : syntax);
      yield* start(END_OF_ITEM, null, 0, syntax);
    }
    yield* start(END_OF_SEQUENCE, null, 0, syntax);
  }
}

function start(tag, vr, length, syntax) {
  const isLittleEndian = syntax !== BIG_ENDIAN;
  const name = numbers(2, isLittleEndian, parseInt(tag.slice(1, 5), 16), parseInt(tag.slice(5), 16));
  if (!vr) return [name, numbers(4, isLittleEndian, length)];
  if (LONG_TYPES.includes(vr)) return [name, utf8(`${vr}\0\0`), numbers(4, isLittleEndian, length)];
  return [name, utf8(vr), numbers(2, isLittleEndian, length)];
}
