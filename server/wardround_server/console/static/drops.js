// Takes the files that are chosen, or dropped anywhere on the page.

import { Problem } from "./api.js";

// `take` gets a zone and the promise of its files. `zoneFor` says which zone a drop at an element goes to.
export function watchDrops(zones, zoneFor, take) {
  const highlight = (over) => zones.forEach((zone) => zone.box.classList.toggle("over", zone === over));
  for (const zone of zones) {
    for (const input of zone.box.querySelectorAll("[type=file]")) {
      input.addEventListener("change", () => {
        take(zone, [...input.files].map((file) => ({ name: file.webkitRelativePath || file.name, file })));
        // Or choosing the same file again would go unnoticed.
        input.value = "";
      });
    }
  }
  window.addEventListener("dragover", (event) => {
    event.preventDefault();
    highlight(zoneFor(event.target));
  });
  window.addEventListener("dragleave", () => highlight(null));
  window.addEventListener("drop", (event) => {
    event.preventDefault();
    highlight(null);
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    if (items.length) take(zoneFor(event.target), Promise.all(items.map(filesOf)).then((found) => found.flat(Infinity), unreadable));
  });
}

function filesOf(item) {
  const entry = item.webkitGetAsEntry();
  return entry ? filesIn(entry) : { name: item.getAsFile().name, file: item.getAsFile() };
}

async function filesIn(entry) {
  if (entry.isFile) return { name: entry.fullPath.slice(1), file: await new Promise((...ends) => entry.file(...ends)) };
  const reader = entry.createReader();
  const entries = [];
  // A folder comes in batches, and an empty one ends it.
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) entries.push(...batch);
  return Promise.all(entries.map(filesIn));
}

function unreadable() {
  throw new Problem({ cause: "The browser cannot read what was dropped.", remedy: "Choose it with the button." });
}
