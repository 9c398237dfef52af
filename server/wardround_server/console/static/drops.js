// The places where a case's files are dropped or chosen.

const DICOM_PREAMBLE_BYTES = 132;

// Returns each field's files, kept up to date. `onChange` is called before they change, `onError` if that fails.
export function watchDrops(zones, onChange, onError) {
  const chosen = new Map(zones.map((zone) => [zone, []]));
  for (const zone of zones) {
    const caption = zone.querySelector("[data-chosen]");
    const prompt = caption.textContent;
    const take = (offered) => {
      const files = withoutScraps(offered);
      onChange();
      chosen.set(zone, files);
      zone.classList.toggle("filled", files.length > 0);
      caption.textContent = files.length ? describe(files, offered.length - files.length) : prompt;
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

// The reader takes a file that is too short for DICOM, and named like the slices, for a slice whose copy failed.
// It gets no names from here, so it would take an export's lock file for one too.
function withoutScraps(files) {
  const pattern = (file) => file.name.replace(/\d+/g, "0");
  const patterns = new Set(files.filter((file) => file.size >= DICOM_PREAMBLE_BYTES).map(pattern));
  return patterns.size ? files.filter((file) => patterns.has(pattern(file))) : files;
}

function describe(files, scraps) {
  const kilobytes = files.reduce((sum, file) => sum + file.size, 0) / 1000;
  const size = kilobytes < 1000 ? `${Math.ceil(kilobytes)} kB` : `${(kilobytes / 1000).toFixed(1)} MB`;
  const leftOut = scraps ? ` · ${scraps} left out, too small for an image` : "";
  return `${files.length === 1 ? files[0].name : `${files.length} files`} · ${size}${leftOut}`;
}
