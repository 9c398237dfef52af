// Clears the page, in every tab, as soon as its sign-in ends or another begins. None of that needs the network.

const RETRY_MS = 5000;
// Tabs tell each other the browser's present sign-in through this entry. It is no secret, and opens nothing.
const KEY = "wardround-sign-in";

const own = document.body.dataset.signIn;
const left = `left ${own}`;
const ending = new AbortController();
let endsAt = Infinity;

export const signedIn = ending.signal;
export const hasSignIn = Boolean(own);

export function signOut() {
  localStorage.setItem(KEY, left);
  history.replaceState(null, "", "/");
  end();
}

// What the server says of the browser's sign-in.
export function confirmSignIn(signIn, secondsLeft = null) {
  if (secondsLeft !== null) endsAt = Date.now() + 1000 * secondsLeft;
  if (signIn !== own) end();
}

export function end() {
  if (!own || signedIn.aborted) return;
  ending.abort();
  document.body.replaceChildren(document.getElementById("signed-out").content);
  document.title = "Signed out · wardround";
  reloadWhenReached();
}

// A sign-out that did not reach the server is repeated, here or by the next page that opens.
async function reloadWhenReached() {
  const [method, url] = localStorage.getItem(KEY) === left ? ["POST", "/console/sign-out"] : ["GET", "/console/pulse"];
  const answer = await fetch(url, { method, headers: { "X-Wardround-Console": "1" } }).catch(() => null);
  if (answer?.ok || answer?.status === 401) location.reload();
  else setTimeout(reloadWhenReached, RETRY_MS);
}

// By the clock and not by a timer, which stands still while a laptop sleeps.
function check() {
  if (localStorage.getItem(KEY) !== own || Date.now() >= endsAt) end();
}

if (own) {
  if (localStorage.getItem(KEY) !== left) localStorage.setItem(KEY, own);
  for (const name of ["storage", "pageshow", "focus"]) window.addEventListener(name, check);
  setInterval(check, 1000);
  check();
}
