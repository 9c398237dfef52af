// Puts words into the page. They only ever become text, never markup.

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

export function fromTemplate(id) {
  return document.importNode(document.getElementById(id).content.firstElementChild, true);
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

export function showProblem(place, { code, message, remedy = "Reload the page, and try again." }) {
  // The API quotes a command in backticks.
  const advice = remedy.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  if (/^(signed_out|token_)/.test(code) && !document.getElementById("token")) {
    const link = element("a", { href: "/", target: "_blank" }, "Sign in on a new tab");
    advice.splice(0, advice.length, link, ", then try again here. What you entered stays.");
  }
  showOutcome(place, "error", element("strong", {}, message), " ", ...advice);
}
