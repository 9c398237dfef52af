// A DICOM file with nothing but its pixels and what kept_headers.py lists.

import { blankCodestream } from "./bare_pictures.js";
import { bareHead, dicomBytes, plainText, withText } from "./dicom.js";
import { rules } from "./rules.js";

const kept = rules.kept.dicom;
const digits = (element) => plainText(element).replace(/[:.]/g, "");

// The dates and times in a file, each after its tag.
export function momentsIn(elements) {
  return elements.flatMap((element) => {
    if (element.items) return element.items.flatMap(momentsIn);
    return element.tag in kept.ranked ? [element.tag + digits(element)] : [];
  });
}

// `ranks` gives the place of each of the series' moments.
export function bareDicom(file, standIns, ranks) {
  const bareItem = (elements) => elements.flatMap((element) => bareElement(element, elements));

  function bareElement(element, neighbours) {
    const { tag, items, fragments } = element;
    if (tag in kept.copied) {
      // Bytes that should be a sequence could hide anything.
      if (Boolean(items) !== (kept.copied[tag] === "SQ")) throw new TypeError("an element of the wrong type");
      if (items) return { ...element, items: items.map(bareItem) };
      if (fragments && /^1\.2\.840\.10008\.1\.2\.4\.1(0\d|10)\b/.test(file.syntax)) throw new TypeError("a video");
      fragments?.slice(1).forEach(blankCodestream);
      return element;
    }
    if (kept.numbered.includes(tag)) return withText(element, standIns.for(file.textOf(element)));
    if (tag in kept.excerpted) return withText(element, plainText(element).match(kept.excerpted[tag])?.[0] ?? "");
    if (tag in kept.ranked && digits(element)) {
      return withText(element, String(ranks.get(tag + digits(element))).padStart(kept.ranked[tag], "0"));
    }
    return isKeptPrivate(element, neighbours) ? element : [];
  }

  return dicomBytes(bareHead(file.syntax), bareItem(file.elements), file.syntax);
}

// A private tag means what its block's creator says, and another creator may keep a name there.
function isKeptPrivate({ tag, bytes }, neighbours) {
  return Object.entries(kept.private).some(([privateTag, creator]) => {
    const creatorTag = `${privateTag.slice(0, 5)}0010`;
    if (!bytes || ![privateTag, creatorTag].includes(tag)) return false;
    const owner = neighbours.find((each) => each.tag === creatorTag);
    return owner?.bytes && plainText(owner).toUpperCase() === creator;
  });
}
