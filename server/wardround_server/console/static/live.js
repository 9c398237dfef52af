// Keeps the parts marked data-live as the server would now draw them, without losing what was typed or focused.
//
// The page is fetched again when the server's pulse says that something has changed. Progress and presence are no
// such changes, so a page that shows them asks to be fetched with data-every.

import { send } from "./api.js";
import { confirmSignIn, hasSignIn, signedIn } from "./session.js";

const PULSE_S = 5;
const NO_ANSWER = "The server does not answer. Trying again.";

const drawn = new WeakMap([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));
let timer;
let asked = 0;
let drawnChanges = null;

export async function refresh() {
  const turn = ++asked;
  const request = await send("GET", location.href, { type: "document" }).catch(() => null);
  if (turn !== asked || signedIn.aborted) return false;
  const page = request?.response;
  const isFresh = request?.status === 200;
  if (isFresh) {
    confirmSignIn(page.body.dataset.signIn);
    page.querySelectorAll("[data-live]").forEach(redraw);
    if (!signedIn.aborted) document.dispatchEvent(new Event("redrawn"));
  }
  const isSameRefusal = document.getElementById("refusal") && page;
  sayWhyStale(isFresh || isSameRefusal ? "" : (page?.getElementById("refusal")?.textContent ?? NO_ANSWER));
  schedule();
  return isFresh;
}

async function takePulse() {
  const request = await send("GET", "/console/pulse", { type: "json" }).catch(() => null);
  if (request?.status !== 200) return null;
  confirmSignIn(request.response.sign_in, request.response.seconds_left);
  return request.response;
}

async function look() {
  const pulse = await takePulse();
  if (!pulse) {
    drawnChanges = null;
    sayWhyStale(NO_ANSWER);
  } else if (!document.hidden && (pulse.changes !== drawnChanges || document.querySelector("[data-every]"))) {
    if (await refresh()) drawnChanges = pulse.changes;
  }
  schedule();
}

function sayWhyStale(why) {
  const stale = document.getElementById("stale");
  const text = `This page is out of date. ${why}`;
  if (!stale) return;
  stale.hidden = !why;
  if (stale.textContent !== text) stale.textContent = text;
}

function redraw(fresh) {
  const part = document.getElementById(fresh.id);
  if (!part) return;
  Object.assign(part.dataset, fresh.dataset);
  if (drawn.get(part) === fresh.innerHTML) return;
  drawn.set(part, fresh.innerHTML);
  const edited = [...part.querySelectorAll(":is(input, textarea, select)[id]")].filter(isEdited);
  const opened = part.querySelectorAll("details[id][open]");
  const focused = document.activeElement;
  const hadFocus = part.contains(focused);
  part.replaceChildren(...fresh.childNodes);
  for (const { id } of opened) document.getElementById(id)?.toggleAttribute("open", true);
  for (const { id, value, checked } of edited) {
    const input = document.getElementById(id);
    const isOffered = !input?.options || [...input.options].some((option) => option.value === value);
    if (input && !input.disabled && isOffered) Object.assign(input, { value, checked });
  }
  if (hadFocus) [...part.querySelectorAll("*")].find((each) => isSame(each, focused))?.focus({ preventScroll: true });
}

function isEdited(input) {
  return input.value !== input.defaultValue || input.checked !== input.defaultChecked;
}

function isSame(one, other) {
  return other.id ? one.id === other.id : one.cloneNode().isEqualNode(other.cloneNode());
}

function schedule() {
  clearTimeout(timer);
  const seconds = document.querySelector("[data-every]")?.dataset.every ?? PULSE_S;
  if (!signedIn.aborted) timer = setTimeout(look, 1000 * seconds);
}

if (hasSignIn) {
  takePulse();
  schedule();
  document.addEventListener("visibilitychange", () => document.hidden || look());
}
