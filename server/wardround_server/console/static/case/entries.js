// The files that were chosen, with each zip opened, and the format of each.
//
// An entry has a `name`, a `size`, a `format` or none, and `read` for its bytes.

import { Problem } from "../api.js";
import { isGzip } from "./bare_volumes.js";
import { letters, requireSize, unpacked } from "./bytes.js";
import { rules } from "./rules.js";

const { fflate } = window;
const HEAD_BYTES = 4096;

const begins = (head, signature) => new RegExp(signature, "sy").test(head);
const bytesOf = async (blob) => new Uint8Array(await blob.arrayBuffer());

// `files` has each file with its `name` within what was chosen.
export async function entriesOf(files) {
  requireCount(files.length);
  const found = files.map(({ name, file }) =>
    reading(name, async () => {
      const entry = sniffed({ name, size: file.size, read: () => bytesOf(file) }, await bytesOf(file.slice(0, HEAD_BYTES)));
      return entry.head.startsWith("PK") && mayHoldAScan(entry) ? unzipped(name, await entry.read()) : entry;
    }),
  );
  return (await Promise.all(found)).flat().sort((one, other) => one.name.localeCompare(other.name));
}

export const mayHoldAScan = (entry) => begins(entry.head, rules.mayHoldAScan);
export const unreadFormat = (entry) => rules.unread.find(([, signature]) => begins(entry.head, signature))?.[0];

// Whatever goes wrong with a file, nothing of it is sent.
export async function reading(name, work) {
  try {
    return await work();
  } catch (error) {
    if (error instanceof Problem) throw error;
    if (error instanceof DOMException) {
      throw new Problem({ cause: `${name} cannot be read: it has changed, or is gone.`, remedy: "Choose it again." });
    }
    throw new Problem({
      cause: `${name} is damaged, cut off or unusually stored, so its headers cannot be removed. Nothing was sent.`,
      remedy: "Copy or export it again, with no password.",
    });
  }
}

function unzipped(name, zip) {
  let [count, size] = [0, 0];
  // This first pass unpacks nothing.
  const tally = (member) => {
    requireCount((count += 1));
    requireSize((size += member.originalSize));
  };
  fflate.unzipSync(zip, { filter: tally });
  return Object.entries(fflate.unzipSync(zip))
    .filter(([path]) => !path.endsWith("/"))
    .map(([path, bytes]) => sniffed({ name: `${name}/${path}`, size: bytes.length, read: () => bytes.slice() }, bytes));
}

function sniffed(entry, bytes) {
  const start = bytes.subarray(0, HEAD_BYTES);
  const head = letters(start);
  const inner = isGzip(start) ? letters(unpacked(fflate.Gunzip, start, HEAD_BYTES), 0, HEAD_BYTES) : head;
  const format = rules.signatures.find(([, signature]) => begins(inner, signature))?.[0];
  return { ...entry, head, format: isGzip(start) && format !== "nifti" ? undefined : format };
}

function requireCount(count) {
  if (count <= rules.maxFiles) return;
  const cause = `These are over ${rules.maxFiles.toLocaleString("en")} files.`;
  throw new Problem({ cause, remedy: "Choose the folder or zip of one case." });
}
