// Keeps the parts marked data-live as the server would now draw them, without losing what was typed or focused.

import { send } from "./api.js";

const drawn = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));
let timer;
let asked = 0;

export async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const request = await send("GET", location.href, { type: "document" }).catch(() => null);
  if (turn !== asked) return;
  const isFresh = request?.status === 200;
  const isSignedOut = request?.status === 401;
  if (isFresh) request.response.querySelectorAll("[data-live]").forEach(redraw);
  const stale = document.getElementById("stale");
  const why = isSignedOut ? "you are signed out. Reload it to sign in." : "the server does not answer. Trying again.";
  if (isSignedOut || stale.hidden) stale.textContent = `This page is out of date: ${why}`;
  stale.hidden = isFresh;
  if (!isSignedOut) schedule();
}

function redraw(fresh) {
  const part = document.getElementById(fresh.id);
  if (!part) return;
  Object.assign(part.dataset, fresh.dataset);
  if (drawn.get(fresh.id) === fresh.innerHTML) return;
  drawn.set(fresh.id, fresh.innerHTML);
  const [inputs, focused] = [part.querySelectorAll("input[id]"), document.activeElement];
  const hadFocus = part.contains(focused);
  part.replaceChildren(...fresh.childNodes);
  for (const { id, value, checked } of inputs) {
    const input = document.getElementById(id);
    if (input && !input.disabled) Object.assign(input, { value, checked });
  }
  if (hadFocus) [...part.querySelectorAll("*")].find((each) => isSame(each, focused))?.focus({ preventScroll: true });
}

function isSame(one, other) {
  return other.id ? one.id === other.id : one.cloneNode().isEqualNode(other.cloneNode());
}

function schedule() {
  const seconds = document.querySelector("[data-every]")?.dataset.every;
  if (seconds) timer = setTimeout(() => (document.hidden ? schedule() : refresh()), 1000 * seconds);
}

schedule();
