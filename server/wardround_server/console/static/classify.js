// Uploads a case, shows the answer, and fetches its reports.

import { drawAnswer } from "./answer.js";
import { Problem, json, post } from "./api.js";
import { watchDrops } from "./drops.js";
import { clearOutcome, element, showOutcome, showProblem } from "./text.js";

const EXTENSIONS = { fhir: "json", dicom: "dcm" };
const UNREADABLE = { message: "The browser cannot read what was dropped.", remedy: "Choose it with the button." };

const [form, result, working] = ["case", "result", "working"].map((id) => document.getElementById(id));
const zones = [...form.querySelectorAll(".drop")];
const belowForm = (outcome) => form.after(outcome);
const chosen = watchDrops(zones, forget, () => showProblem(belowForm, UNREADABLE));
let pending = new AbortController();

// An answer must never stand beside files other than its own.
function forget() {
  pending.abort();
  pending = new AbortController();
  result.replaceChildren();
  clearOutcome();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  forget();
  attempt(form, belowForm, async (signal) => {
    const prediction = await json(await upload("heat_map=true", signal));
    signal.throwIfAborted();
    const inputs = zones.map((zone) => zone.dataset.field).filter((field) => field !== "mask");
    result.append(drawAnswer({ ...prediction, notes: prediction.notes.map(withNames) }, inputs));
    for (const button of result.querySelectorAll("[data-format]")) {
      button.onclick = () => downloadReport(button.dataset.format, prediction.model_version);
    }
    document.getElementById("verdict").focus();
  });
});

function downloadReport(format, shownVersion) {
  const reports = document.getElementById("reports");
  const place = (outcome) => reports.after(outcome);
  if (reports.ariaBusy) return;
  clearOutcome();
  attempt(reports, place, async (signal) => {
    const answer = await upload(`format=${format}`, signal);
    const version = answer.getResponseHeader("Wardround-Model-Version");
    if (version !== String(shownVersion)) {
      const cause = `No report was saved: this answer is from version ${shownVersion}, and now ${version} is published.`;
      throw new Problem({ cause, remedy: "Classify the case again, then download its report." });
    }
    const download = `${form.dataset.study}-version-${version}-report.${EXTENSIONS[format]}`;
    element("a", { href: URL.createObjectURL(answer.response), download }).click();
    showOutcome(place, "success", `Your browser has ${download}.`);
  });
}

async function attempt(part, place, work) {
  const { signal } = pending;
  part.ariaBusy = "true";
  try {
    await work(signal);
  } catch (problem) {
    if (!signal.aborted) showProblem(place, { ...problem, message: withNames(problem.message) });
  } finally {
    part.ariaBusy = null;
    working.textContent = "";
  }
}

// The server knows a file only by its field and its number. Its name is put back here.
function withNames(text) {
  return text.replace(/(?:[\w-]+\/)?([\w-]+) \(part (\d+)\)/g, (whole, field, number) => {
    return chosen.get(zones.find((zone) => zone.dataset.field === field))?.[number - 1]?.name ?? whole;
  });
}

function upload(query, signal) {
  const body = new FormData();
  for (const [zone, files] of chosen) {
    if (!files.length) {
      const cause = `${zone.querySelector("legend").textContent}: no file is chosen.`;
      throw new Problem({ cause, remedy: "Drop one there, or choose one." });
    }
    // A file's own name may be a patient's.
    for (const file of files) body.append(zone.dataset.field, file, "upload");
  }
  const onProgress = (share) => {
    working.textContent = share < 1 ? `Uploading, ${10 * Math.floor(10 * share)}%` : "Classifying…";
  };
  onProgress(0);
  return post(`${form.action}?${query}`, { body, signal, onProgress });
}
