// Finds parts by name, op or shape, and lists them.

/** Returns the parts that match every word of a query, best first, as {part, reason}. */
function findParts(parts, query) {
  const terms = termsOf(query);
  const matches = [];
  for (const part of terms.length ? parts.slice(1) : []) {
    const hits = terms.map((term) => bestHit(part, term));
    if (hits.includes(null)) continue;
    const reason = [...new Set(hits.map((hit) => hit.reason))].filter(Boolean).join(", ");
    matches.push({ part, reason, rank: sum(hits.map((hit) => hit.rank)) });
  }
  return matches.sort((a, b) => a.rank - b.rank);
}

/** Splits a query into words. The spaces within a shape, as in `3, 3` or `3 3`, do not split it. */
function termsOf(query) {
  const words = query
    .toLowerCase()
    .replace(/\[[^\]]*\]?/g, (shape) => shape.replace(/(\w)\s+(?=\w)/g, "$1,").replace(/\s+/g, ""))
    .replace(/\s*,\s*/g, ",")
    .replace(/\s+\]/g, "]")
    .replace(/(?<![\w./])(\d+)\s+(?:[x×]\s+)?(?=\d)/g, "$1,")
    .split(/\s+/);
  return words.filter(Boolean).map((text) => {
    const isProduct = /^\d+([x×]\d+)+$/.test(text);
    return {
      text,
      shape: isProduct ? text.replace(/[x×]/g, ",") : text.replace(/^\((.*)\)$/, "[$1]"),
    };
  });
}

/** Returns how a part best matches a word, or null. A lower `rank` is a better match. */
function bestHit(part, { text, shape }) {
  const has = (candidate) => candidate.toLowerCase().includes(text);
  const is = (candidate) => candidate.toLowerCase() === text;
  if (is(part.title) || part.names.some(is)) return { rank: 0, reason: "" };
  if (part.ops.some(is)) return { rank: 1, reason: `op ${part.ops.find(is)}` };
  for (const [word, types] of [
    ["weight", part.weights],
    ["out", part.outputs],
  ]) {
    const type = types.find((candidate) => hasSizes(candidate, shape));
    if (type) return { rank: 2, reason: `${word} ${type}` };
  }
  if (has(part.title)) return { rank: 3, reason: "" };
  if (part.ops.some(has)) return { rank: 4, reason: `op ${part.ops.find(has)}` };
  if (has(part.name)) return { rank: 5, reason: "" };
  return part.names.some(has) ? { rank: 6, reason: `node ${part.names.find(has)}` } : null;
}

/**
 * Returns whether a type contains `sizes` as whole numbers, so `3,64` is not found in `[13, 640]`.
 */
function hasSizes(type, sizes) {
  const text = type.toLowerCase().replaceAll(" ", "");
  const joins = (at) => /^\w\w$/.test(text.slice(Math.max(at - 1, 0), at + 1));
  for (let at = text.indexOf(sizes); at >= 0; at = text.indexOf(sizes, at + 1)) {
    if (!joins(at) && !joins(at + sizes.length)) return true;
  }
  return false;
}

/** The search box and its list. `onFound` gets all the matching parts, and `onChosen` one. */
class Search {
  constructor(parts, onFound, onChosen) {
    Object.assign(this, { parts, onFound, onChosen, matches: [], chosen: -1 });
    this.input = byId("query");
    this.list = byId("matches");
    this.input.addEventListener("input", () => this.update());
    this.input.addEventListener("keydown", (event) => this.onKey(event));
  }

  clear() {
    this.input.value = "";
    this.update();
  }

  update() {
    this.matches = findParts(this.parts, this.input.value);
    this.chosen = -1;
    byId("found").hidden = !this.input.value.trim();
    this.showMore = fillInPages(this.list, this.matches, ({ part, reason }, index) =>
      entryOf(part, [part.name, reason || part.lines[0]], () => this.choose(index)),
    );
    this.list.scrollTop = 0;
    this.showCount();
    this.onFound(this.matches.map(({ part }) => part));
  }

  showCount() {
    const all = counted(this.matches.length, "match", "matches");
    const place = this.chosen < 0 ? "" : `${numbers.format(this.chosen + 1)} of `;
    byId("match-count").textContent = place + all;
  }

  choose(index) {
    this.list.children[this.chosen]?.removeAttribute("aria-current");
    this.chosen = index;
    this.showCount();
    this.onChosen(this.matches[index].part);
    this.showMore(index + 1);
    const { list } = this;
    const entry = list.children[index];
    entry.setAttribute("aria-current", true);
    // `scrollIntoView` would scroll the notebook around the page too.
    const least = entry.offsetTop + entry.offsetHeight - list.clientHeight;
    list.scrollTop = clamp(list.scrollTop, least, entry.offsetTop);
  }

  onKey(event) {
    const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
    const count = this.matches.length;
    if (!step || !count || event.isComposing) return;
    event.preventDefault();
    this.choose(step > 0 ? (this.chosen + 1) % count : (this.chosen > 0 ? this.chosen : count) - 1);
  }
}
