// A NIfTI, NRRD or MHA file with nothing but its voxels and what kept_headers.py lists.

import { Problem } from "../api.js";
import { joined, letters, unpacked, utf8, viewOf } from "./bytes.js";
import { rules } from "./rules.js";

const { fflate } = window;
const MAX_TEXT_HEADER_BYTES = 4 << 20;

export const isGzip = (bytes) => bytes[0] === 0x1f && bytes[1] === 0x8b;
const packed = (bytes) => fflate.gzipSync(bytes, { level: 1, mtime: 0 });

// It is packed anew if it was packed, since gzip's own header has the file's name.
export function bareNifti(stored) {
  const bytes = isGzip(stored) ? unpacked(fflate.Gunzip, stored) : stored;
  const { size, offset, voxelBytes } = niftiLayout(bytes);
  if (!(offset < bytes.length)) throw new RangeError("no voxels");
  // Extensions lie between the header and the voxels, and may hold whole DICOM headers.
  const header = new Uint8Array(Math.max(offset, size + 4));
  for (const [start, end] of rules.kept.nifti[size]) header.set(bytes.subarray(start, end), start);
  bytes.set(header);
  const bare = bytes.subarray(0, header.length + voxelBytes);
  return isGzip(stored) ? packed(bare) : bare;
}

function niftiLayout(bytes) {
  const isSecond = letters(bytes, 4, 7) === "n+2";
  const size = isSecond ? 540 : 348;
  const isLittleEndian = viewOf(bytes).getUint32(0, true) === size;
  const number = (type, at) => Number(viewOf(bytes)[`get${type}`](at, isLittleEndian));
  const side = (axis) => (isSecond ? number("BigInt64", 16 + 8 * axis) : number("Int16", 40 + 2 * axis));
  let voxelBytes = number("Int16", isSecond ? 14 : 72) / 8;
  for (let axis = 1; axis <= Math.min(side(0), 7); axis += 1) voxelBytes *= side(axis);
  return { size, voxelBytes, offset: isSecond ? number("BigInt64", 168) : number("Float32", 108) };
}

export function bareNrrd(bytes, name, standIns) {
  const { lines, voxels } = split(bytes, /\r?\n\r?\n/, name);
  if (lines.some((line) => /^data ?file:/.test(line))) throw detached(name);
  const kept = lines.flatMap((line) => {
    const segment = line.match(/^(Segment\d+_Name:=)(.*)/);
    if (segment) return segment[1] + standIns.for(segment[2]);
    return line.match(`^(?:${rules.kept.nrrd})`) ? line : [];
  });
  const isNamed = lines.some((line) => /^encoding: gz/i.test(line)) && isGzip(voxels) && voxels[3];
  return joined([utf8(`${kept.join("\n")}\n\n`), isNamed ? packed(unpacked(fflate.Gunzip, voxels)) : voxels]);
}

export function bareMetaImage(bytes, name) {
  const { lines, voxels } = split(bytes, /(?<=^\s*ElementDataFile\s*=\s*LOCAL *)\r?\n/im, name);
  const kept = lines.filter((line) => line.trimStart().match(`^(?:${rules.kept.metaimage})`));
  return joined([utf8(`${kept.join("\n")}\n`), voxels]);
}

function split(bytes, endOfHeader, name) {
  // This encoding has one letter for each byte.
  const end = new TextDecoder("latin1").decode(bytes.subarray(0, MAX_TEXT_HEADER_BYTES)).match(endOfHeader);
  if (!end) throw detached(name);
  const lines = new TextDecoder().decode(bytes.subarray(0, end.index)).split(/\r?\n/);
  return { lines, voxels: bytes.subarray(end.index + end[0].length) };
}

function detached(name) {
  const cause = `${name} is only a header, whose voxels lie in another file.`;
  return new Problem({ cause, remedy: "Save it as one NIfTI, NRRD or MHA file." });
}
