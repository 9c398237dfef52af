// Draws a prediction.

import { counted, element, fill, fromTemplate } from "./text.js";

// What is at the top and at the left of each plane, as radiologists hang it.
const SIDES = { axial: ["A", "R"], coronal: ["S", "R"], sagittal: ["S", "A"] };

const peak = (view) => Math.max(...view.heat.flat());

// No model is certain, so rounding must not say that it is.
function percent(probability) {
  return probability > 0.99 ? ">99%" : probability < 0.01 ? "<1%" : `${Math.round(100 * probability)}%`;
}

export function drawAnswer(prediction, sent) {
  const { unfamiliar, classes } = prediction;
  const notes = prediction.notes.map((note) => sent.withNames(note));
  // The page says that in its own place.
  const warnings = prediction.warnings.filter((text) => !text.startsWith("unfamiliar image"));
  const flags = prediction.flags.map(flagInWords);
  const answer = fill(fromTemplate("answer-template"), {
    unfamiliar,
    familiar: !unfamiliar,
    verdict: unfamiliar ? "Unfamiliar image" : prediction.label,
    version: prediction.model_version,
    warnings: warnings.length,
    notes: notes.length,
    dicom: sent.isDicom,
    flags: flags.length,
  });
  const part = (id) => answer.querySelector(`#${id}`);
  answer.querySelector("summary[hidden]").remove();
  answer.classList.toggle("unfamiliar", unfamiliar);
  for (const [id, texts] of Object.entries({ warnings, notes, flags, "label-set": prediction.label_set })) {
    part(id).append(...texts.map((text) => element("li", {}, text)));
  }
  part("flags").classList.toggle("warning", prediction.flags.some((flag) => flag.flagged !== false));
  part("classes").append(...classes.map(drawClass));
  part("probabilities").open = part("heat").checked = !unfamiliar;
  part("card").href = `versions/${prediction.model_version}`;
  part("whose").append(...sent.facts().map((facts) => fill(fromTemplate("facts-template"), facts)));
  part("views").append(...drawViews(prediction.heat_map, sent.inputs.map(({ zone }) => zone.input)));
  return answer;
}

function flagInWords({ label, flagged, sensitivity }) {
  if (flagged === null) return `Not assessed for ${label}, so it is not ruled out.`;
  const aim = `${+(100 * sensitivity).toFixed(1)}% sensitivity`;
  return `${flagged ? "Flagged" : "Not flagged"} for ${label}, at a threshold that aims at ${aim}.`;
}

function drawClass({ label, probability, patients, sites }) {
  const support = `Learnt from ${counted(patients, "patient")} at ${counted(sites, "site")}`;
  const row = fill(fromTemplate("class-template"), { label, support, probability: percent(probability) });
  row.querySelector("progress").value = probability;
  return row;
}

function drawViews(views, inputs) {
  const isNamed = inputs.length > 1;
  return inputs.flatMap((input) =>
    [null, ...Object.keys(SIDES)]
      .map((plane) => views.filter((view) => view.plane === plane && (!isNamed || view.input === input)))
      .filter((stack) => stack.length)
      .map((stack) => drawStack(stack, [isNamed && input, stack[0].plane].filter(Boolean).join(", "), views[0])),
  );
}

// `stack` has the slices of one plane, the hottest first, which is the one to start at.
function drawStack(stack, title, hottest) {
  const figure = fromTemplate("view-template");
  const [picture, overlay] = figure.querySelectorAll("img");
  const slider = Object.assign(figure.querySelector("input"), { max: stack.length, hidden: stack.length === 1 });
  const show = () => {
    const view = stack.find((each) => each.slice === slider.valueAsNumber);
    const [top, left] = SIDES[view.plane] ?? [];
    const facts = [stack.length > 1 && `${view.slice} of ${stack.length}`, view.plane && view === hottest && "hottest"];
    const slice = facts.filter(Boolean).join(" · ");
    fill(figure, { title, slice, top, left });
    picture.src = `data:image/png;base64,${view.picture_png}`;
    overlay.src = `data:image/png;base64,${view.overlay_png}`;
    picture.alt = `${title || "The image"}${view.plane ? `, slice ${view.slice}` : ""}. ${whereHot(view)}`;
  };
  figure.classList.toggle("hottest", stack[0] === hottest);
  Object.assign(slider, { value: stack[0].slice, ariaLabel: `Slice of ${title}`, oninput: show });
  show();
  return figure;
}

function whereHot(view) {
  const hottest = peak(view);
  if (!hottest) return "The heat map shows nothing here.";
  const row = view.heat.findIndex((patches) => patches.includes(hottest));
  const third = (place, words) => words[Math.floor((3 * (place + 0.5)) / view.heat.length)];
  const across = third(view.heat[row].indexOf(hottest), ["left", "centre", "right"]);
  return `The heat map peaks at the ${third(row, ["upper", "middle", "lower"])} ${across} of the picture.`;
}
