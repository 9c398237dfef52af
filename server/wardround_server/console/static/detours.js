// Shows the study's other pages in place of this one, so that a case is still here afterwards without being stored.

import { send } from "./api.js";
import { refresh } from "./live.js";
import { signedIn } from "./session.js";

// A link is a detour while `hasCase` holds. Gives the function that ends one.
export function allowDetours(hasCase) {
  const main = document.getElementById("main");
  const home = { path: location.pathname, title: document.title };
  const study = new URL(".", location.href).href;
  let setAside = null;
  let shown = home.path;

  async function show() {
    const address = location.href;
    shown = location.pathname + location.search;
    if (location.pathname === home.path) {
      if (setAside) replace(setAside, home.title);
      setAside = null;
      return refresh();
    }
    const page = (await send("GET", address, { type: "document" }).catch(() => null))?.response;
    if (address !== location.href || signedIn.aborted) return;
    if (!page) return history.back();
    setAside ??= [...main.children];
    replace([...page.getElementById("main").children], page.title);
    refresh();
  }

  function replace(children, title) {
    main.replaceChildren(...children);
    document.title = title;
    main.focus();
    window.scrollTo(0, 0);
  }

  function go(address) {
    if (address !== location.href) history.pushState(null, "", address);
    show();
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || link?.hash);
    if (!link?.href.startsWith(study) || !isPlain || !hasCase()) return;
    event.preventDefault();
    go(link.href);
  });
  window.addEventListener("popstate", () => {
    // A link within the page changes only the hash.
    if (location.pathname + location.search !== shown) show();
  });
  return () => setAside && go(new URL(home.path, study).href);
}
