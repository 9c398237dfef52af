// Finds the scans among the chosen files: one file, or the DICOM series of one patient. Only one is ever sent.
//
// A scan has its `entries` and a `name`. A DICOM one also has a `title`, its `moments` and the patient's `identity`.

import { Problem } from "../api.js";
import { counted } from "../text.js";
import { bareDicom, momentsIn } from "./bare_dicom.js";
import { barePicture } from "./bare_pictures.js";
import { bareMetaImage, bareNifti, bareNrrd } from "./bare_volumes.js";
import { DicomFile } from "./dicom.js";
import { entriesOf, mayHoldAScan, reading, unreadFormat } from "./entries.js";
import { rules } from "./rules.js";

const BARE = { photograph: barePicture, webp: barePicture, nifti: bareNifti, nrrd: bareNrrd, metaimage: bareMetaImage };
const TAGS = {
  directory: "x00041220",
  imageType: "x00080008",
  date: "x00080020",
  modality: "x00080060",
  description: "x0008103e",
  patient: "x00100020",
  series: "x0020000e",
  number: "x00200011",
  frames: "x00280008",
  rows: "x00280010",
};
const DRAWINGS = ["SEG", "RTSTRUCT"];
const DICOM_PREAMBLE_BYTES = 132;

const isPicture = ({ format }) => BARE[format] === barePicture;
const stem = ({ name }) => name.replace(/^.*\/|\.[^./]*$/g, "");
const pattern = ({ name }) => name.replace(/\d+/g, "0");

export async function scansIn(files, isMask) {
  const entries = await entriesOf(files);
  const dicom = entries.filter(({ format }) => format === "dicom");
  const stems = new Set(dicom.map(stem));
  const isPreview = (entry) => isPicture(entry) && dicom.length && (rules.kind === "volume" || stems.has(stem(entry)));
  const others = entries.filter((entry) => entry.format !== "dicom" && (entry.format || mayHoldAScan(entry)));
  const [first, second] = [...dicom.slice(0, 1), ...others.filter((entry) => !isPreview(entry))];
  if (second) {
    const cause = `${first.name} and ${second.name} are separate scans, and may be of different patients.`;
    throw new Problem({ cause, remedy: "Choose one scan at a time." });
  }
  if (!first?.format) throw noImage(entries);
  if (!dicom.length) return [{ entries: [first], name: first.name, isLikely: true }];
  requireNoFailedCopy(entries, dicom);
  return seriesIn(dicom, isMask);
}

function noImage(entries) {
  const unread = entries.find(unreadFormat);
  const what = entries.length === 1 ? entries[0].name : "What you chose";
  const cause = unread ? `${unread.name} is ${unreadFormat(unread)}, which is not read here.` : `${what} holds no image.`;
  return new Problem({ cause, remedy: `Choose ${rules.accepted}.` });
}

// An empty file that is named like the slices beside it is one of them. At either end it leaves no gap.
function requireNoFailedCopy(entries, dicom) {
  const patterns = new Set(dicom.map(pattern));
  const lost = entries.find((entry) => entry.size < DICOM_PREAMBLE_BYTES && patterns.has(pattern(entry)));
  if (lost) throw new Problem({ cause: `${lost.name} is damaged or cut off.`, remedy: "Copy or export it again." });
}

async function seriesIn(entries, isMask) {
  const instances = [];
  for (const entry of entries) instances.push(await reading(entry.name, () => instanceOf(entry)));
  const patients = new Set(instances.map(({ patient }) => patient).filter(Boolean));
  if (patients.size > 1) {
    const cause = `These are images of ${patients.size} patients, such as ${[...patients].slice(0, 2).join(" and ")}.`;
    throw new Problem({ cause, remedy: "Choose the folder or zip of one case." });
  }
  const drawings = instances.filter(({ modality }) => DRAWINGS.includes(modality));
  if (isMask && drawings.length) return drawings.map((drawing) => scanOf([drawing]));
  const images = instances.filter(({ isImage, modality }) => isImage && ![...DRAWINGS, "RTDOSE"].includes(modality));
  if (!images.length) {
    const cause = "This is DICOM, but no scan: a report, a directory or a segmentation, perhaps.";
    throw new Problem({ cause, remedy: "Choose the images themselves." });
  }
  const groups = rules.kind === "image" ? images.map((image) => [image]) : bySeries(images);
  return groups.map(scanOf).sort((one, other) => one.number - other.number);
}

async function instanceOf(entry) {
  const file = new DicomFile(await entry.read());
  if (!file.has(TAGS.modality) && !file.has(TAGS.rows) && !file.has(TAGS.directory)) throw new RangeError("cut off");
  const { directory, rows, ...texts } = TAGS;
  return {
    ...Object.fromEntries(Object.entries(texts).map(([name, tag]) => [name, file.text(tag)])),
    entry,
    isImage: file.has(rows),
    moments: momentsIn(file.elements),
    identity: Object.fromEntries(Object.keys(rules.identity).map((tag) => [tag, file.text(tag)])),
  };
}

// An anonymiser may have given each slice a series UID of its own.
function bySeries(images) {
  const sizes = Map.groupBy(images, ({ series }) => series);
  const key = ({ series, date, number, description, modality }) =>
    series && sizes.get(series).length > 1 ? series : [date, number, description, modality].join();
  return [...Map.groupBy(images, key).values()];
}

function scanOf(instances) {
  const { patient, date, number, description, modality, identity } = instances[0];
  const entries = instances.map(({ entry }) => entry);
  const frames = instances.reduce((sum, instance) => sum + (Number(instance.frames) || 1), 0);
  const isLocaliser = (each) => /LOCALIZER/i.test(each.imageType) || new RegExp(rules.localiser, "i").test(each.description);
  const name = [number && `Series ${number}`, description].filter(Boolean).join(": ") || "A series with no name";
  return {
    entries,
    name: entries.length === 1 ? entries[0].name : commonFolder(entries),
    title: `${name} (${[modality, counted(frames, "image")].filter(Boolean).join(", ")})`,
    number: Number(number),
    patient,
    date: date.replace(/^(\d{4})\.?(\d\d)\.?(\d\d)$/, "$1-$2-$3"),
    identity,
    moments: instances.flatMap(({ moments }) => moments),
    isLikely: !instances.every(isLocaliser) && (rules.kind === "image" || frames > 1),
  };
}

function commonFolder(entries) {
  const folders = entries[0].name.split("/").slice(0, -1);
  while (folders.length && !entries.every(({ name }) => name.startsWith(`${folders.join("/")}/`))) folders.pop();
  return folders.join("/") || `${entries[0].name} and ${entries.length - 1} more`;
}

// The scan's files as they are sent, and the SHA-1 of its first as it was chosen.
export async function bareFiles({ entries, moments = [] }, standIns, signal) {
  const ranks = new Map([...new Set(moments)].sort().map((moment, index) => [moment, index + 1]));
  const files = [];
  let sha1;
  for (const { name, format, read } of entries) {
    await reading(name, async () => {
      const bytes = await read();
      sha1 ??= new Uint8Array(await crypto.subtle.digest("SHA-1", bytes));
      const bare = format === "dicom" ? bareDicom(new DicomFile(bytes), standIns, ranks) : BARE[format](bytes, name, standIns);
      files.push(new Blob([bare]));
    });
    signal?.throwIfAborted();
  }
  return { files, sha1 };
}
