// Puts the patient and the examination back into a report, which the server made without knowing them.

import { DicomFile, dicomBytes, plainText, withText } from "./dicom.js";
import { rules } from "./rules.js";

// What an anonymiser has left that is no date, time or sex is dropped. Old files write 1994.11.05 and 11:20:00.
const VALID = {
  DA: (text) => text.replaceAll(".", "").match(/^\d{4}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$/)?.[0],
  TM: (text) => text.replaceAll(":", "").match(/^([01]\d|2[0-3])([0-5]\d([0-6]\d(\.\d{1,6})?)?)?$/)?.[0],
  CS: (text) => text.toUpperCase().match(/^[MFO]$/)?.[0],
};

// `inputs` has each input of the case, in order, with its `scan` and `sha1`.
export async function fhirReport(blob, inputs, restore) {
  const report = JSON.parse(await blob.text(), (_, value) => (typeof value === "string" ? restore(value) : value));
  const files = inputs.filter(({ scan }) => !scan.identity);
  report.contained
    .filter(({ resourceType }) => resourceType === "Media")
    .forEach((media, index) => {
      const { scan, sha1 } = files[index];
      media.content = { title: scan.name, size: scan.entries[0].size, hash: btoa(String.fromCharCode(...sha1)) };
    });
  return new Blob([JSON.stringify(report, null, 2)], { type: blob.type });
}

export async function dicomReport(blob, inputs, restore) {
  const report = new DicomFile(new Uint8Array(await blob.arrayBuffer()));
  const restored = (element) => {
    if (element.items) return { ...element, items: element.items.map((item) => item.map(restored)) };
    return element.vr === "UI" ? withText(element, restore(plainText(element))) : element;
  };
  const { identity } = inputs.find(({ scan }) => scan.identity).scan;
  const patient = Object.entries(rules.identity)
    .filter(([tag]) => identity[tag] || report.has(tag))
    .map(([tag, vr]) => withText({ tag, vr }, VALID[vr] ? (VALID[vr](identity[tag]) ?? "") : identity[tag]));
  const others = report.elements.filter(({ tag }) => !(tag in rules.identity)).map(restored);
  return new Blob([dicomBytes(report.head, [...others, ...patient], report.syntax)], { type: blob.type });
}
