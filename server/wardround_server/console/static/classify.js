// Sends a case, shows the answer, and fetches its reports.

import { drawAnswer } from "./answer.js";
import { Problem, json } from "./api.js";
import { allowDetours } from "./detours.js";
import { watchDrops } from "./drops.js";
import { refresh } from "./live.js";
import { SentCase } from "./sent_case.js";
import { signedIn } from "./session.js";
import { clearOutcome, element, showOutcome, showProblem } from "./text.js";
import { Zone } from "./zone.js";

const [form, result, working] = ["case", "result", "working"].map((id) => document.getElementById(id));
const zones = [...form.querySelectorAll(".drop")].map((box) => new Zone(box));
const belowForm = (outcome) => form.after(outcome);
const comeBack = allowDetours(() => zones.some((zone) => !zone.isEmpty));
let pending = new AbortController();
let shownVersion = null;
// Whether the files in the zones have had an answer, and so are a finished case.
let isFinished = false;

watchDrops(zones, zoneFor, take);
form.addEventListener("change", ({ target }) => target.matches("select") && forget());
form.addEventListener("submit", classify);
document.addEventListener("redrawn", markIfOutdated);
signedIn.addEventListener("abort", () => {
  forget();
  zones.forEach((zone) => zone.clear());
});

// An answer must never stand beside files other than its own.
function forget() {
  pending.abort();
  pending = new AbortController();
  form.ariaBusy = null;
  working.textContent = "";
  result.replaceChildren();
  clearOutcome();
}

function zoneFor(target) {
  const firstEmpty = isFinished ? null : zones.find((zone) => zone.isEmpty);
  return zones.find((zone) => zone.box.contains(target)) ?? firstEmpty ?? zones[0];
}

// After an answer, new files begin a new case. The last patient's other inputs must not become part of it.
function take(zone, files) {
  comeBack();
  forget();
  if (isFinished) zones.forEach((each) => each.clear());
  isFinished = false;
  zone.take(files).catch((problem) => showProblem(belowForm, problem));
}

function classify(event) {
  event.preventDefault();
  if (form.ariaBusy) return;
  forget();
  attempt(form, belowForm, async (signal) => {
    working.textContent = "Removing the headers…";
    const sent = await SentCase.of(zones, signal);
    const prediction = await json(await upload(sent, { heat_map: true }, signal));
    signal.throwIfAborted();
    isFinished = true;
    shownVersion = prediction.model_version;
    result.append(drawAnswer(prediction, sent));
    for (const button of result.querySelectorAll("[data-format]")) {
      button.onclick = () => downloadReport(sent, button.dataset.format);
    }
    result.querySelector("#verdict").focus();
    refresh();
  });
}

function markIfOutdated() {
  const notice = result.querySelector("#outdated");
  if (notice) notice.hidden = document.getElementById("study").dataset.published === String(shownVersion);
}

function downloadReport(sent, format) {
  const reports = result.querySelector("#reports");
  const place = (outcome) => reports.after(outcome);
  if (reports.ariaBusy) return;
  clearOutcome();
  attempt(reports, place, async (signal) => {
    const answer = await upload(sent, { format }, signal);
    const version = answer.getResponseHeader("Wardround-Model-Version");
    if (version !== String(shownVersion)) {
      const cause = `No report was saved: this answer is from version ${shownVersion}, and now ${version} is published.`;
      throw new Problem({ cause, remedy: "Classify the case again, then download its report." });
    }
    const { name, content } = await sent.report(format, answer.response, `${form.dataset.study}-v${version}`);
    signal.throwIfAborted();
    const link = element("a", { href: URL.createObjectURL(content), download: name });
    link.click();
    signal.addEventListener("abort", () => URL.revokeObjectURL(link.href));
    showOutcome(place, "success", `Your browser has ${name}.`);
  });
}

async function attempt(part, place, work) {
  const { signal } = pending;
  part.ariaBusy = "true";
  try {
    await work(signal);
  } catch (problem) {
    if (!signal.aborted) showProblem(place, problem);
  }
  if (signal.aborted) return;
  part.ariaBusy = null;
  working.textContent = "";
}

async function upload(sent, query, signal) {
  const onProgress = (share) => {
    working.textContent = share < 1 ? `Uploading, ${10 * Math.floor(10 * share)}%` : "Classifying…";
  };
  try {
    return await sent.send(form.action, query, { signal, onProgress });
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    if (problem.choices) sent.zoneIn(problem.message)?.offer(problem.choices, sent.restore);
    throw new Problem({ ...problem, cause: sent.withNames(problem.message) });
  }
}
