// This file holds the tree of parts from content.py, tracks which groups are open, and derives the
// edges between the visible boxes.

// More edges than this from one box would make a row of labels too wide to read.
const MOST_APART = 3;

async function readContent(packed) {
  const bytes = Uint8Array.from(atob(packed), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

/** Returns the value under a key of a map, which `make` supplies if it is missing. */
function ensure(map, key, make) {
  let value = map.get(key);
  if (value === undefined) map.set(key, (value = make()));
  return value;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) ensure(groups, keyOf(item), () => []).push(item);
  return [...groups.values()];
}

/** Returns whether `part` is `group` or lies within it. */
function contains(group, part) {
  return group.index <= part.index && part.index <= group.last;
}

/** Returns the groups around a part, outermost first and without the root. */
function groupsAround(part) {
  const groups = [];
  for (let group = part.parent; group.parent; group = group.parent) groups.push(group);
  return groups.reverse();
}

class Graph {
  constructor({ parts, tensors, links }) {
    tensors.forEach((tensor, index) => (tensor.index = index));
    parts.forEach((part, index) => {
      // The parts within a group come right after it, up to the one numbered `last`.
      Object.assign(part, { index, last: index, children: [], parent: parts[part.parent] ?? null });
      part.parent?.children.push(part);
    });
    for (const part of parts.slice(1).reverse()) {
      part.parent.last = Math.max(part.parent.last, part.last);
      part.unused = part.unused.map((index) => tensors[index]);
    }
    this.parts = parts;
    this.root = parts[0];
    this.links = links.map(([source, target, tensor]) => ({
      source: parts[source],
      target: parts[target],
      tensor: tensors[tensor] ?? null,
    }));
  }

  /** Opens a group, and with it any child that is a subgraph or is the only child. */
  open(group) {
    if (!group.children.length) return;
    group.isOpen = true;
    for (const child of group.children) {
      if (child.opensWithParent || group.children.length === 1) this.open(child);
    }
  }

  setAllOpen(isOpen) {
    for (const part of this.parts.slice(1)) part.isOpen = isOpen && part.children.length > 0;
  }

  /** Returns the root, the open groups and the boxes, each group before what is in it. */
  visible() {
    const found = [];
    for (let index = 0; index < this.parts.length; index++) {
      const part = this.parts[index];
      found.push(part);
      if (!part.isOpen) index = part.last;
    }
    return found;
  }

  /** Returns the part itself, or the closed group that hides it. */
  shownAs(part) {
    return groupsAround(part).find((group) => !group.isOpen) ?? part;
  }

  /**
   * Returns the edges between the boxes, as {source, tensors, targets}.
   * A control input has no tensors, and a result that nothing takes has no targets.
   */
  edges() {
    const boxes = this.visible().filter((part) => !part.isOpen);
    const boxOf = new Array(this.parts.length);
    for (const box of boxes) boxOf.fill(box, box.index, box.last + 1);
    const [carried, waiting] = [new Map(), new Map()];
    for (const { source, target, tensor } of this.links) {
      const [start, end] = [boxOf[source.index], boxOf[target.index]];
      if (start === end) continue;
      if (tensor)
        ensure(
          ensure(carried, start, () => new Map()),
          end,
          () => new Set(),
        ).add(tensor);
      else ensure(waiting, start, () => new Set()).add(end);
    }
    return boxes.flatMap((source) => {
      const toEach = [...(carried.get(source) ?? [])].map(([target, tensors]) => ({
        source,
        tensors: [...tensors],
        targets: [target],
      }));
      const edges = bundled(toEach);
      if (source.unused.length) edges.push({ source, tensors: source.unused, targets: [] });
      if (waiting.has(source))
        edges.push({ source, tensors: [], targets: [...waiting.get(source)] });
      return edges;
    });
  }
}

/**
 * Merges the edges that leave one box until they are few enough to read. Edges that carry the same
 * tensors are always merged. If too many remain, so are those of the same types, and then all.
 */
function bundled(edges) {
  const same = (field) => (edge) => [...new Set(edge.tensors.map((x) => x[field]))].sort().join();
  if (edges.length > 1) edges = joined(edges, same("index"));
  if (edges.length > MOST_APART) edges = joined(edges, same("type"));
  return edges.length > MOST_APART + 1 ? joined(edges, () => "") : edges;
}

/** Merges the edges that have equal keys. */
function joined(edges, keyOf) {
  return groupBy(edges, keyOf).map((some) => ({
    source: some[0].source,
    tensors: [...new Set(some.flatMap((edge) => edge.tensors))],
    targets: some.flatMap((edge) => edge.targets),
  }));
}
