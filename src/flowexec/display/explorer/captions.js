// This file writes and measures the text of boxes, frames and edges.

const LINE = 15;
const STACK = 4; // how far the second outline of a closed group stands out
const BAR = 4; // the height of the bar that shows a share of the time
const HEADER = 22; // the height of a frame's title
const BOX_SIDE = 12;
const BOX_TOP = 5;
const MOST_LABEL_LINES = 3;
const LONGEST_TYPE = 64;

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `100px ${getComputedStyle(byId("canvas")).fontFamily}`;
const CELL = ruler.measureText("0").width;

function textWidth(text, size = 11) {
  // The font is monospaced, but other scripts may come from another font.
  const width = /^[ -~×]*$/.test(text) ? text.length * CELL : ruler.measureText(text).width;
  return Math.ceil((width * size) / 100);
}

const numbers = new Intl.NumberFormat("en");

function counted(count, one, many = `${one}s`) {
  return `${numbers.format(count)} ${count === 1 ? one : many}`;
}

/** Cuts a text in the middle, since both ends of a name or a shape are informative. */
function clipped(text, most) {
  if (text.length <= most) return text;
  const chars = [...text];
  return `${chars.slice(0, most / 2).join("")}…${chars.slice(1 - most / 2).join("")}`;
}

function titleOf(part) {
  return part.count > 1 ? `${part.title} ×${numbers.format(part.count)}` : part.title;
}

function frameTitleOf(group) {
  return `▾ ${titleOf(group)}`;
}

function tagWidths(part) {
  return part.tags.map(([, word]) => textWidth(word, 10) + 16);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function boxSize(part) {
  const widths = [textWidth(titleOf(part), 12), ...part.lines.map((line) => textWidth(line))];
  const stack = part.children.length ? STACK : 0;
  let height = LINE * (1 + part.lines.length) + 2 * BOX_TOP + stack;
  if (part.tags.length) height += LINE + 2;
  if (part.share !== null) height += BAR;
  return { width: Math.max(...widths, sum(tagWidths(part)), 40) + 2 * BOX_SIDE + stack, height };
}

/** Returns the lines of the label for some tensors, as {text, isUnknown}. */
function labelOf(tensors) {
  if (!tensors.length) return [{ text: "control", isUnknown: false }];
  const kinds = groupBy(tensors, (tensor) => tensor.type);
  const rest = kinds.length > MOST_LABEL_LINES ? kinds.splice(MOST_LABEL_LINES - 1).flat() : [];
  const lines = kinds.map(({ length, 0: { type, isUnknown } }) => ({
    text: (length > 1 ? `${numbers.format(length)} × ` : "") + clipped(type, LONGEST_TYPE),
    isUnknown,
  }));
  if (rest.length) {
    const isUnknown = rest.some((tensor) => tensor.isUnknown);
    lines.push({ text: `and ${numbers.format(rest.length)} more`, isUnknown });
  }
  return lines;
}
