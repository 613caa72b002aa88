// Gives each vertex of one group its x, keeping the order of the rows and edges straight.
//
// As in Brandes and Köpf's method, vertices are first joined into columns that move as one.

const BOX_GAP = 18;
const LANE_GAP = 10; // between two edges that run side by side
const RELAXATIONS = 3;

/** Joins the vertices into columns, packs those leftward, and then relaxes them. */
function placeRows(rows) {
  markLongestPaths(rows);
  const columns = [];
  rows.forEach((row, index) => {
    for (const segment of index ? straightSegments(rows[index - 1], row.length) : []) {
      segment.lower.column = segment.upper.column;
      segment.lower.shift = segment.upper.shift + segment.upperPort - segment.lowerPort;
    }
    for (const vertex of row) {
      if (vertex.column) continue;
      vertex.column = { x: 0, lefts: [], rights: [], pulls: [], waiting: 0 };
      columns.push(vertex.column);
    }
  });
  rows.forEach(constrain);
  const packed = packLeft(columns);
  for (let round = 0; round < 2 * RELAXATIONS; round++) packed.reverse().forEach(relax);
  for (const row of rows) {
    for (const vertex of row) vertex.x = Math.round(vertex.column.x + vertex.shift);
  }
}

/** Marks the vertices from which a path leads to the last row through a child in every row. */
function markLongestPaths(rows) {
  rows
    .filter((row) => row.length)
    .reverse()
    .forEach((row, height) => {
      for (const vertex of row) {
        const leadsOn = height === 0 || vertex.below.some(({ lower }) => lower.isOnLongestPath);
        vertex.isOnLongestPath = leadsOn && !vertex.isLane;
      }
    });
}

/** Returns the heaviest set of segments under a row that neither cross nor share a vertex. */
function straightSegments(row, lowerCount) {
  // This is a Fenwick tree, which gives the heaviest chain that ends left of a lower vertex.
  const tree = new Array(lowerCount + 1).fill(null);
  const heavier = (a, b) => (b && (!a || b.weight > a.weight) ? b : a);
  const heaviestBefore = (order) => {
    let best = null;
    for (let at = order; at > 0; at -= at & -at) best = heavier(best, tree[at]);
    return best;
  };
  for (const vertex of row) {
    const chains = vertex.below.map((segment) => {
      const before = heaviestBefore(segment.lower.order);
      return { segment, before, weight: (before?.weight ?? 0) + straightness(segment) };
    });
    for (const chain of chains) {
      for (let at = chain.segment.lower.order + 1; at <= lowerCount; at += at & -at) {
        tree[at] = heavier(tree[at], chain);
      }
    }
  }
  const segments = [];
  for (let chain = heaviestBefore(lowerCount); chain; chain = chain.before) {
    segments.push(chain.segment);
  }
  return segments;
}

/** Returns how much it matters that a segment is straight: most in the middle of a long edge. */
function straightness({ upper, lower }) {
  const weight = upper.isLane && lower.isLane ? 8 : upper.isLane || lower.isLane ? 1 : 4;
  // Of several branches the longest is kept straight, so that a stack of blocks does not drift
  // sideways. If they are equally long, the middle one is.
  const offCentre = (vertex, segments, end) =>
    Math.abs(vertex.order - (segments[0][end].order + segments.at(-1)[end].order) / 2);
  const distance = offCentre(lower, upper.below, "lower") + offCentre(upper, lower.above, "upper");
  return weight + (lower.isOnLongestPath ? 1 : 0) + 0.5 / (1 + distance);
}

/** Records the gaps that a row needs between columns, and the pulls of its slanting segments. */
function constrain(row) {
  row.forEach((vertex, order) => {
    const { column, shift } = vertex;
    if (order) {
      const before = row[order - 1];
      const gap = before.part || vertex.part ? BOX_GAP : LANE_GAP;
      const distance = before.shift + before.right + gap + vertex.left - shift;
      column.lefts.push({ other: before.column, distance });
      before.column.rights.push({ other: column, distance });
      column.waiting++;
    }
    for (const { lower, upperPort, lowerPort } of vertex.below) {
      if (lower.column === column) continue;
      const distance = lower.shift + lowerPort - shift - upperPort;
      column.pulls.push({ other: lower.column, distance });
      lower.column.pulls.push({ other: column, distance: -distance });
    }
  });
}

/** Puts each column as far left as it can go, and returns them from left to right. */
function packLeft(columns) {
  const packed = columns.filter((column) => !column.waiting);
  for (const column of packed) {
    for (const { other, distance } of column.rights) {
      other.x = Math.max(other.x, column.x + distance);
      if (!--other.waiting) packed.push(other);
    }
  }
  return packed;
}

/** Moves a column toward the median of what it is joined to, as far as its neighbours allow. */
function relax(column) {
  if (!column.pulls.length) return;
  const wanted = column.pulls
    .map(({ other, distance }) => other.x + distance)
    .sort((a, b) => a - b);
  let x = Math.round((wanted[(wanted.length - 1) >> 1] + wanted[wanted.length >> 1]) / 2);
  for (const { other, distance } of column.lefts) x = Math.max(x, other.x + distance);
  for (const { other, distance } of column.rights) x = Math.min(x, other.x - distance);
  column.x = x;
}
