// The places where a case's files are dropped or chosen.

// Returns each field's files, kept up to date. `onChange` is called before they change, `onError` if that fails.
export function watchDrops(zones, onChange, onError) {
  const chosen = new Map(zones.map((zone) => [zone, []]));
  for (const zone of zones) {
    const caption = zone.querySelector("[data-chosen]");
    const prompt = caption.textContent;
    const take = (files) => {
      onChange();
      chosen.set(zone, files);
      zone.classList.toggle("filled", files.length > 0);
      caption.textContent = files.length ? describe(files) : prompt;
    };
    zone.addEventListener("change", ({ target }) => {
      take([...target.files]);
      // Or choosing the same file again would go unnoticed.
      target.value = "";
    });
    zone.addEventListener("dragover", () => zone.classList.add("over"));
    zone.addEventListener("dragleave", () => zone.classList.remove("over"));
    zone.addEventListener("drop", ({ dataTransfer }) => {
      zone.classList.remove("over");
      const items = [...dataTransfer.items].filter((item) => item.kind === "file");
      const found = items.map((item) => filesIn(item.webkitGetAsEntry()) ?? item.getAsFile());
      take([]);
      Promise.all(found).then((files) => take(files.flat(Infinity)), onError);
    });
  }
  // A file that misses its place would otherwise be opened instead of this page.
  for (const name of ["dragover", "drop"]) window.addEventListener(name, (event) => event.preventDefault());
  return chosen;
}

function filesIn(entry) {
  return entry && (entry.isDirectory ? filesInFolder(entry) : new Promise((...ends) => entry.file(...ends)));
}

async function filesInFolder(folder) {
  const [reader, entries] = [folder.createReader(), []];
  // A folder comes in batches, and an empty one ends it.
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) entries.push(...batch);
  return Promise.all(entries.map(filesIn));
}

function describe(files) {
  const kilobytes = files.reduce((sum, file) => sum + file.size, 0) / 1000;
  const size = kilobytes < 1000 ? `${Math.ceil(kilobytes)} kB` : `${(kilobytes / 1000).toFixed(1)} MB`;
  return `${files.length === 1 ? files[0].name : `${files.length} files`} · ${size}`;
}
