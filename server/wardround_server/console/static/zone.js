// The box for one input of a case: its scans, the one that is picked, and which of its volumes or segments.

import { Problem } from "./api.js";
import { scansIn } from "./case/scans.js";
import { element, fill, fromTemplate } from "./text.js";

const SETTINGS = { phase: "Volume or phase", echo: "Echo", b_value: "b-value", image_type: "Image type", segment: "Segment" };

export class Zone {
  #scans = null;

  constructor(box) {
    this.box = box;
    this.field = box.dataset.field;
    this.input = box.dataset.input;
    this.title = box.querySelector("legend").textContent;
    this.caption = box.querySelector("[data-chosen]");
    this.prompt = this.caption.textContent;
    this.pickers = box.querySelector(".pickers");
  }

  get isEmpty() {
    return this.#scans === null;
  }

  clear() {
    this.#scans = null;
    this.caption.textContent = this.prompt;
    this.pickers.replaceChildren();
    this.box.classList.remove("filled");
  }

  // Files that are still being read when others come are forgotten.
  async take(files) {
    this.clear();
    this.caption.textContent = "Reading…";
    const reading = Promise.resolve(files).then((found) => scansIn(found, this.field === "mask"));
    this.#scans = reading;
    try {
      const scans = await reading;
      if (this.#scans === reading) this.#show(scans);
    } catch (problem) {
      if (this.#scans !== reading) return;
      this.clear();
      throw problem;
    }
  }

  #show(scans) {
    this.box.classList.add("filled");
    const [{ name, patient, date, title }] = scans;
    const who = patient && `Patient ${patient}`;
    const facts = scans.length === 1 ? [name, who, date, title] : [who, `${scans.length} scans`];
    this.caption.textContent = facts.filter(Boolean).join(" · ");
    if (scans.length === 1) return;
    const texts = scans.map((scan) => [scan.title, scan.date, scan.entries.length === 1 && scan.name].filter(Boolean).join(" · "));
    const select = this.#picker("scan", "Series", texts.map((text, index) => [index, text]));
    const likely = scans.filter(({ isLikely }) => isLikely);
    if (likely.length === 1) select.value = scans.indexOf(likely[0]);
    // Another series has other volumes.
    select.addEventListener("change", () => [...this.pickers.children].slice(1).forEach((picker) => picker.remove()));
  }

  async scan() {
    if (this.isEmpty) {
      throw new Problem({ cause: `${this.title}: no file is chosen.`, remedy: "Drop one there, or choose one." });
    }
    const scans = await this.#scans;
    const scan = scans.length === 1 ? scans[0] : scans[this.#select("scan")?.value];
    if (scan) return scan;
    throw new Problem({ cause: `${this.title}: there are ${scans.length} scans.`, remedy: "Pick one under Series." });
  }

  // `choices` is the server's: each setting's options, of which the first word is the value.
  offer(choices, restore) {
    for (const [setting, options] of Object.entries(choices)) {
      if (this.#select(setting)) continue;
      this.#picker(setting, SETTINGS[setting], options.map((option) => [option.split(" ")[0], restore(option)]));
    }
  }

  // As the API takes them.
  picks() {
    const picked = Object.keys(SETTINGS).filter((setting) => this.#select(setting)?.value);
    return picked.map((setting) => `${this.input}.${setting}=${this.#select(setting).value}`);
  }

  #select(setting) {
    return this.pickers.querySelector(`[data-setting=${setting}]`);
  }

  #picker(setting, label, options) {
    const picker = fill(fromTemplate("picker-template"), { label });
    const select = picker.querySelector("select");
    select.id = picker.querySelector("label").htmlFor = `${this.field}-${setting}`;
    select.dataset.setting = setting;
    select.append(...options.map(([value, text]) => element("option", { value }, text)));
    this.pickers.append(picker);
    return select;
  }
}
