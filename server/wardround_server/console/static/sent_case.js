// A case as it is sent: bare files, and what turns the server's words about them back into the user's.

import { post } from "./api.js";
import { dicomReport, fhirReport } from "./case/reports.js";
import { bareFiles } from "./case/scans.js";
import { StandIns } from "./case/stand_ins.js";

const REPORTS = { fhir: { make: fhirReport, suffix: "fhir.json" }, dicom: { make: dicomReport, suffix: "sr.dcm" } };
// The server knows a file only by its field and its number.
const PART = /([\w-]+) \((?:all parts\)(?:\/[\w-]+ \(part (\d+)\))?|part (\d+)\))/g;

export class SentCase {
  static async of(zones, signal) {
    const standIns = new StandIns();
    const scans = await Promise.all(zones.map((zone) => zone.scan()));
    const parts = [];
    for (const [index, zone] of zones.entries()) {
      parts.push({ zone, scan: scans[index], picks: zone.picks(), ...(await bareFiles(scans[index], standIns, signal)) });
    }
    return new SentCase(parts, standIns.restorer());
  }

  constructor(parts, restore) {
    this.parts = parts;
    this.inputs = parts.filter(({ zone }) => zone.field !== "mask");
    this.restore = restore;
  }

  get isDicom() {
    return this.inputs.some(({ scan }) => scan.identity);
  }

  send(url, query, options) {
    const body = new FormData();
    const parameters = new URLSearchParams(query);
    for (const { zone, files, picks } of this.parts) {
      // A file's own name may be a patient's.
      for (const file of files) body.append(zone.field, file, "upload");
      for (const pick of picks) parameters.append("pick", pick);
    }
    return post(`${url}?${parameters}`, { body, ...options });
  }

  withNames(text) {
    return this.restore(text).replace(PART, (whole, field, inFolder, alone) => {
      const scan = this.#part(field)?.scan;
      return scan?.entries[(inFolder ?? alone) - 1]?.name ?? scan?.name ?? whole;
    });
  }

  // The first that `text` speaks of.
  zoneIn(text) {
    return this.#part([...text.matchAll(PART)][0]?.[1])?.zone;
  }

  #part(field) {
    return this.parts.find(({ zone }) => zone.field === field);
  }

  // For each input and the mask, what tells it from another patient's.
  facts() {
    return this.parts.map(({ zone, scan, sha1 }) => ({
      input: this.parts.length > 1 ? zone.title : "",
      source: scan.name,
      patient: scan.patient,
      date: scan.date,
      series: scan.title,
      fingerprint: scan.patient ? "" : fingerprint(sha1),
    }));
  }

  async report(format, blob, model) {
    const { scan, sha1 } = this.inputs.find((input) => input.scan.patient) ?? this.inputs[0];
    const words = [scan.patient || scan.name.replace(/(\.\w{2,4})?(\.gz)?$/, ""), scan.date, fingerprint(sha1), model];
    const name = words.filter(Boolean).join("-").replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(-120);
    const { make, suffix } = REPORTS[format];
    return { name: `${name}.${suffix}`, content: await make(blob, this.inputs, this.restore) };
  }
}

function fingerprint(sha1) {
  return [...sha1.subarray(0, 4)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}
