"use strict";

// A frame is [path, group, number, label]. Every frame is listed, shown or not; a separate image has no number.
const { classes, blocks, others, suggested } = JSON.parse(document.getElementById("state").textContent);
const [PATH, GROUP, NUMBER, LABEL] = [0, 1, 2, 3];
const byId = (id) => document.getElementById(id);
const tiles = [...document.querySelectorAll("[data-block] .tile")].map((element) => ({
  element,
  block: Number(element.parentElement.dataset.block),
  place: Number(element.dataset.place),
}));
const offers = suggested.map((i) => ({ ...tiles[i], element: tiles[i].element.cloneNode(true), original: tiles[i] }));
const earlierLabels = [];
let selection = null; // the block, the two ends, and whether the second is still to be clicked
let unsaved = false;

const colourOf = (label) => `hsl(${(classes.indexOf(label) * 137.5 + 200) % 360} 75% 78%)`;
const ends = () => [Math.min(selection.from, selection.to), Math.max(selection.from, selection.to)];

function draw() {
  const [first, last] = selection ? ends() : [];
  for (const { element, block, place } of [...tiles, ...offers]) {
    const label = blocks[block][place][LABEL];
    element.classList.toggle("selected", selection?.block === block && first <= place && place <= last);
    element.style.setProperty("--colour", label === null ? "" : colourOf(label));
    element.querySelector("b").textContent = label ?? "";
  }
  const labelled = blocks.flat().filter((frame) => frame[LABEL] !== null).length;
  let next = "Click the first frame of a range.";
  if (selection?.open) next = "Click its last frame, or a class for this frame alone.";
  else if (selection) next = `Choose a class for these ${last - first + 1} frames.`;
  byId("status").textContent = `${labelled} frames labelled${unsaved ? ", not saved" : ""}. ${next}`;
}

function select({ block, place }) {
  const closes = selection?.open && selection.block === block;
  selection = { block, from: closes ? selection.from : place, to: place, open: !closes };
  draw();
}

function giveLabel(label) {
  if (!selection) return;
  const [first, last] = ends();
  const frames = blocks[selection.block].slice(first, last + 1);
  earlierLabels.push(frames.map((frame) => [frame, frame[LABEL]]));
  for (const frame of frames) frame[LABEL] = label;
  [selection, unsaved] = [null, true];
  draw();
}

function undo() {
  for (const [frame, label] of earlierLabels.pop() ?? []) [frame[LABEL], unsaved] = [label, true];
  draw();
}

function addButton(name, index) {
  const button = Object.assign(document.createElement("button"), { textContent: `${name} `, value: name });
  if (index < 9) button.append(Object.assign(document.createElement("kbd"), { textContent: index + 1 }));
  button.style.setProperty("--colour", colourOf(name));
  button.onclick = () => giveLabel(name);
  byId("classes").append(button);
}

// Text that a spreadsheet would run gets an apostrophe in front, which training takes off again.
const cell = (value) => `"${String(value ?? "").replace(/^[-+=@]/, "'$&").replaceAll('"', '""')}"`;

function table() {
  const rows = [];
  for (const frames of [...blocks, ...others.map((frame) => [frame])]) {
    frames.forEach((frame, i) => {
      if (frame[LABEL] === null) return;
      const goesOn = [PATH, GROUP, LABEL].every((part) => frame[part] === frames[i - 1]?.[part]);
      if (goesOn) rows.at(-1)[4] = frame[NUMBER];
      else rows.push([frame[PATH], frame[LABEL], frame[GROUP], frame[NUMBER], frame[NUMBER]]);
    });
  }
  return ["path,label,group,first,last", ...rows.map((row) => row.map(cell).join(",")), ""].join("\r\n");
}

function save() {
  const href = URL.createObjectURL(new Blob(["\ufeff", table()], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "labels.csv" }).click();
  unsaved = false;
  draw();
}

classes.forEach(addButton);
for (const tile of tiles) tile.element.onclick = () => select(tile);
for (const offer of offers) {
  byId("suggested").append(offer.element);
  offer.element.onclick = () => {
    selection = null;
    select(offer);
    offer.original.element.scrollIntoView({ block: "center" });
  };
}
byId("clear").onclick = () => giveLabel(null);
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("size").oninput = ({ target }) => document.body.style.setProperty("--size", `${target.value}px`);
byId("add").onsubmit = (event) => {
  event.preventDefault();
  const field = event.target.elements.name;
  const name = field.value.trim();
  if (name && !classes.includes(name)) addButton(name, classes.push(name) - 1);
  field.value = "";
  field.blur();
};
document.onkeydown = (event) => {
  if (event.target.name === "name") return;
  if (event.ctrlKey || event.metaKey) {
    if (event.key === "z") undo();
  } else if (event.key === "Escape") {
    selection = null;
    draw();
  } else if (/^\d$/.test(event.key) && event.key <= classes.length) giveLabel(classes[event.key - 1] ?? null);
};
window.onbeforeunload = (event) => {
  if (unsaved) event.preventDefault();
};
draw();
