// Puts words into the page. They only ever become text, never markup.

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function fill(root, values) {
  for (const slot of root.querySelectorAll("[data-text]")) slot.textContent = values[slot.dataset.text] ?? "";
  for (const part of root.querySelectorAll("[data-if]")) part.hidden = !values[part.dataset.if];
  return root;
}

// Found at once, since a detour sets them aside.
const TEMPLATES = new Map([...document.querySelectorAll("template")].map((template) => [template.id, template]));

export function fromTemplate(id) {
  return document.importNode(TEMPLATES.get(id).content.firstElementChild, true);
}

export function clearOutcome() {
  document.getElementById("outcome")?.remove();
}

// A page has one outcome at a time. `place` is given it, to put it where it belongs.
export function showOutcome(place, tone, ...children) {
  clearOutcome();
  const role = tone === "error" ? "alert" : "status";
  const outcome = element("p", { id: "outcome", className: `notice ${tone}`, role, tabIndex: -1 }, ...children);
  place(outcome);
  outcome.focus();
}

// An error with no remedy is the browser's own, whose words would not help.
export function showProblem(place, { message, remedy }) {
  const cause = remedy ? withCode(message) : ["This page hit an unexpected error."];
  showOutcome(place, "error", element("strong", {}, ...cause), " ", ...withCode(remedy ?? "Reload it, and try again."));
}

// The API quotes a command in backticks.
function withCode(text) {
  return text.split(/`(wardround [^`]*)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}
