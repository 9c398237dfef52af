// Sends each form to its REST route as JSON. The page stays as it is, so a refusal loses nothing that was typed.

import { Problem, json, post } from "./api.js";
import { refresh } from "./live.js";
import { signOut, signedIn } from "./session.js";
import { clearOutcome, fill, showOutcome, showProblem } from "./text.js";

const split = (text, at) => text.split(at).map((part) => part.trim()).filter(Boolean);

const READ = {
  text: (input) => input.value.trim(),
  list: (input) => split(input.value, ","),
  lines: (input) => split(input.value, "\n"),
  share: (input) => (input.value ? Number((input.valueAsNumber / 100).toFixed(4)) : null),
  subgroups: (input) => split(input.value, "\n").map(subgroupOf),
  flag: (input) => input.checked,
  choice: (input) => new FormData(input.form).getAll(input.name),
};

// "sex = F, M" or "age < 50, 70"
function subgroupOf(line) {
  const [, column, sign, list] = line.match(/^([^=<]+)([=<])(.+)$/) ?? [];
  if (column) return { column: column.trim(), [sign === "=" ? "values" : "cuts"]: split(list, ",") };
  throw new Problem({ cause: `Subgroups: “${line}” names none.`, remedy: "Write it as sex = F, M or as age < 50, 70." });
}

const THEN = {
  // After a download, the browser would still show the page to sign in.
  "sign-in": () => (location.pathname.startsWith("/v1/") ? location.assign("/") : location.reload()),
  "open-study": async (answer) => location.assign(`/console/studies/${(await json(answer)).name}/rounds`),
  "show-invitation": showInvitation,
  "show-token": showToken,
};

// The same request after a lost answer carries the same key, and so starts no second round.
const keys = new Map();

document.addEventListener("submit", async (event) => {
  const form = event.target;
  // A field named "method" hides the form's own property.
  if (form.getAttribute("method") !== "post" || "own" in form.dataset) return;
  event.preventDefault();
  if (form.dataset.then === "sign-out") return signOut();
  if (form.ariaBusy || !questionsOf(form).every((question) => confirm(question))) return;
  // A live part is redrawn.
  const anchor = form.closest("[data-live]");
  const place = (outcome) => (anchor ? anchor.before(outcome) : form.after(outcome));
  clearOutcome();
  for (const input of form.elements) input.ariaInvalid = null;
  form.ariaBusy = "true";
  try {
    const answer = await submit(form);
    form.reset();
    if (form.dataset.then) return await THEN[form.dataset.then](answer);
    await refresh();
    const note = "withNote" in form.dataset ? ` ${(await json(answer)).note}` : "";
    showOutcome(place, "success", form.dataset.done + note);
  } catch (problem) {
    if (signedIn.aborted) return;
    showProblem(place, problem instanceof Problem ? byLabel(form, problem) : problem);
    // The page may have offered what is no longer possible.
    if (anchor) refresh();
  } finally {
    form.ariaBusy = null;
  }
});

// A field's own question is asked only if it was changed.
function questionsOf(form) {
  const changed = [...form.elements].filter((input) => input.value !== input.defaultValue);
  return [form, ...changed].map((part) => part.dataset.confirm).filter(Boolean);
}

async function submit(form) {
  const body = JSON.stringify(contents(form));
  const headers = { "Content-Type": "application/json" };
  if (form.dataset.then === "sign-in") {
    headers.Authorization = `Bearer ${encodeURIComponent(form.elements.token.value.trim())}`;
  }
  if ("once" in form.dataset) {
    if (!keys.has(body)) keys.set(body, crypto.randomUUID());
    headers["Idempotency-Key"] = keys.get(body);
  }
  const answer = await post(form.action, { method: form.dataset.verb, body, headers });
  keys.delete(body);
  for (const url of split(form.dataset.also ?? "", " ")) await post(url, { body, headers });
  return answer;
}

// A field named recipe.epochs becomes {recipe: {epochs}}. An empty one is left to the server's default.
function contents(form) {
  const body = {};
  for (const input of [...form.elements].filter((each) => each.name)) {
    const value = READ[input.dataset.as ?? "text"](input);
    if (input.dataset.as === "choice" && !value.length) {
      throw new Problem({ cause: "Nothing is ticked.", remedy: `Tick one or more ${input.name}.` });
    }
    if (value?.length === 0) continue;
    // A key may be a label's name, and so have dots of its own.
    const path = [...input.name.split("."), ...(input.dataset.key ? [input.dataset.key] : [])];
    const last = path.pop();
    path.reduce((parent, key) => (parent[key] ??= {}), body)[last] = value;
  }
  return form.dataset.itemOf ? { [form.dataset.itemOf]: [body] } : body;
}

// The API names a field by its path in the body. Here it is named by its label, marked, and brought into view.
function byLabel(form, problem) {
  const start = form.dataset.itemOf ? `${form.dataset.itemOf}.0.` : "";
  const labelOf = (input) => input.labels[0].textContent.trim();
  const located = problem.message.replace(/\bbody(?:\.([\w.]+))?: /g, (whole, path) => {
    const names = (input) => input.name && input.labels && `${path}.`.startsWith(`${start}${input.name}.`);
    const input = [...form.elements].find(names);
    if (!input) return path ? whole : "";
    input.ariaInvalid = "true";
    input.closest("details")?.toggleAttribute("open", true);
    return `${labelOf(input)}: `;
  });
  const withLabels = (text) =>
    text.replace(/\b[a-z]+(?:\.[a-z]+)?_[a-z_]+\b/g, (name) => {
      const input = [...form.elements].find((each) => each.labels && `.${each.name}`.endsWith(`.${name}`));
      return input ? `“${labelOf(input)}”` : name;
    });
  return new Problem({ cause: withLabels(located), remedy: withLabels(problem.remedy) });
}

async function showInvitation(answer) {
  const { invitation, site, url, expires_at, replaces_key } = await json(answer);
  const loopback = /^(localhost|127\.[\d.]+|\[::1\])$/.test(new URL(url).hostname);
  const values = { site, url, loopback, until: expires_at.slice(0, 10), replaces: replaces_key };
  await showSecret(invitation, values);
}

async function showToken(answer) {
  const { token, name, expires_at } = await json(answer);
  await showSecret(token, { name, until: expires_at.slice(0, 10) });
}

async function showSecret(secret, values) {
  await refresh();
  const notice = fill(document.getElementById("secret"), values);
  notice.hidden = false;
  const text = Object.assign(notice.querySelector("textarea"), { value: secret });
  text.focus();
  text.select();
}
