// Orders the vertices within each row of one group, so that few of its segments cross.
//
// This is the barycentre method. layout.js describes vertices and segments.

// A sweep takes time in proportion to the vertices, so a huge group gets fewer sweeps.
const MOST_SWEEPS = 8;
const SWEPT_VERTICES = 3000;

/** Reorders `rows` in place. With `isQuick`, it keeps the order of the first sweep. */
function orderRows(rows, isQuick) {
  const size = sum(rows.map((row) => row.length));
  const sweeps = isQuick ? 0 : Math.min(MOST_SWEEPS, Math.floor(SWEPT_VERTICES / size));
  // Lanes do best on the left, where there are no labels, unless fewer edges cross on the right.
  const lanesLast = rows.map((row) => [...row].sort((a, b) => a.isLane - b.isLane));
  let best = improved(rows, sweeps);
  if (best.crossings) {
    const other = improved(lanesLast, sweeps);
    if (other.crossings < best.crossings) best = other;
  }
  best.rows.forEach((row, rank) => numberRow((rows[rank] = row)));
}

/** Returns the best order that the sweeps find, with its crossings unless `sweeps` is 0. */
function improved(rows, sweeps) {
  rows.forEach(numberRow);
  sweep(rows, "above", upperPlace);
  const copy = () => rows.map((row) => [...row]);
  let best = { rows: copy(), crossings: sweeps ? countCrossings(rows) : null };
  for (let round = 0; round < sweeps && best.crossings; round++) {
    if (round % 2) sweep(rows, "above", upperPlace);
    else sweep([...rows].reverse(), "below", lowerPlace);
    // Swapping where it makes no difference lets a later sweep get past a tie.
    for (const row of rows) swapNeighbours(row, round % 4 > 1);
    const crossings = countCrossings(rows);
    if (crossings < best.crossings) best = { rows: copy(), crossings };
  }
  return best;
}

function numberRow(row) {
  row.forEach((vertex, order) => (vertex.order = order));
}

// The ports of a frame are in a fixed order, so each counts as a fraction of a place.
function upperPlace({ upper, upperPort }) {
  return upper.order + upperPort / (upper.left + upper.right + 1);
}

function lowerPlace({ lower, lowerPort }) {
  return lower.order + lowerPort / (lower.left + lower.right + 1);
}

/** Sorts each row by its neighbours on one side. A vertex that has none keeps its place. */
function sweep(rows, side, placeOf) {
  for (const row of rows) {
    const movable = row.filter((vertex) => vertex[side].length);
    for (const vertex of movable) {
      let total = 0;
      for (const segment of vertex[side]) total += placeOf(segment);
      vertex.barycentre = total / vertex[side].length;
    }
    movable.sort((a, b) => a.barycentre - b.barycentre);
    let next = 0;
    for (let order = 0; order < row.length; order++) {
      if (row[order][side].length) row[order] = movable[next++];
    }
    numberRow(row);
  }
}

/** Swaps adjacent vertices wherever that removes crossings, and with `swapsTies` on a tie. */
function swapNeighbours(row, swapsTies) {
  for (let order = 1; order < row.length; order++) {
    const [left, right] = [row[order - 1], row[order]];
    const [now, swapped] = [crossingsBetween(left, right), crossingsBetween(right, left)];
    if (swapped < now || (swapsTies && now && swapped === now)) {
      [row[order - 1], row[order]] = [right, left];
      [right.order, left.order] = [order - 1, order];
    }
  }
}

/** Returns how often the segments of two vertices cross when they are in this order. */
function crossingsBetween(left, right) {
  let crossings = 0;
  for (const [side, placeOf] of [
    ["above", upperPlace],
    ["below", lowerPlace],
  ]) {
    for (const a of left[side]) for (const b of right[side]) crossings += placeOf(a) > placeOf(b);
  }
  return crossings;
}

function countCrossings(rows) {
  let crossings = 0;
  for (const row of rows) {
    const ends = row.flatMap((vertex) => vertex.below.map((x) => [upperPlace(x), lowerPlace(x)]));
    ends.sort((a, b) => a[0] - b[0] || a[1] - b[1]);
    // Each step of an insertion sort by the lower ends undoes one crossing.
    const sorted = [];
    for (const [, lower] of ends) {
      let place = sorted.length;
      for (; place > 0 && sorted[place - 1] > lower; place--) sorted[place] = sorted[place - 1];
      crossings += sorted.length - place;
      sorted[place] = lower;
    }
  }
  return crossings;
}
