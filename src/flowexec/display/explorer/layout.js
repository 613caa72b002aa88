// Lays out the open groups in rows from top to bottom, each by itself and the innermost first.
//
// An open group is then one large box within its parent, with a port on its top or bottom side for
// each edge that crosses its frame. Within one group:
//
// - A route is the piece of an edge that lies there. It starts at a child or at the frame's top,
//   and ends at some children, and perhaps at the frame's bottom too.
// - A vertex takes room in a row. It is a child with the labels under it, a port of the frame, or
//   a lane, which is where a route passes through a row. So no edge runs through a box.
// - A segment is the piece of a route between vertices of two neighbouring rows.

const FRAME_PADDING = 12;
const ARROW = 7;
const FORK = 14; // Several edges from one box fan out over this height.
const LABEL_GAP = 6;
// With more routes than this, the search for fewer crossings would make a click slow.
const MOST_ROUTES_UNTANGLED = 15000;

/**
 * Returns the visible parts, a rectangle for each, and the routes. A rectangle's `spine` is the x
 * at which the flow enters it. A route's coordinates are relative to the rectangle of its `group`.
 */
function layOut(graph) {
  const visible = graph.visible();
  const byGroup = routesByGroup(graph.edges());
  const routes = [...byGroup.values()].flatMap((byEdge) => [...byEdge.values()]);
  const isQuick = routes.length > MOST_ROUTES_UNTANGLED;
  const rectangles = new Map();
  for (const part of [...visible].reverse()) {
    const within = [...(byGroup.get(part)?.values() ?? [])];
    const rectangle = part.isOpen
      ? layOutGroup(part, within, rectangles, isQuick)
      : boxRectangle(part);
    rectangles.set(part, rectangle);
  }
  for (const part of visible.slice(1)) {
    const [rectangle, outer] = [rectangles.get(part), rectangles.get(part.parent)];
    rectangle.x += outer.x;
    rectangle.y += outer.y;
  }
  return { visible, rectangles, routes };
}

function boxRectangle(part) {
  const { width, height } = (part.size ??= boxSize(part));
  const spine = (width - (part.children.length ? STACK : 0)) >> 1;
  return { x: 0, y: 0, width, height, spine };
}

/** Cuts each edge into routes, and returns them by their group and then by their edge. */
function routesByGroup(edges) {
  const routes = new Map();
  for (const edge of edges) {
    edge.label = labelOf(edge.tensors);
    const routeIn = (group) =>
      ensure(
        ensure(routes, group, () => new Map()),
        edge,
        () => ({
          edge,
          group,
          source: null,
          targets: new Set(),
          leaves: false,
          segments: [],
          stem: null,
        }),
      );
    routeIn(edge.source.parent).source = edge.source;
    for (const target of edge.targets) {
      let start = edge.source;
      while (!contains(start.parent, target)) {
        routeIn(start.parent).leaves = true;
        start = start.parent;
        routeIn(start.parent).source = start;
      }
      for (let end = target; end !== start.parent; end = end.parent) {
        routeIn(end.parent).targets.add(end);
      }
    }
  }
  return routes;
}

/** Lays out a group's children, and returns the group's rectangle with the x of each port. */
function layOutGroup(group, routes, rectangles, isQuick) {
  const rows = buildRows(group, routes, rectangles);
  orderRows(rows, isQuick);
  for (const vertex of rows.flat()) {
    vertex.above.sort((a, b) => upperPlace(a) - upperPlace(b));
    vertex.below.sort((a, b) => lowerPlace(a) - lowerPlace(b));
    if (vertex.isBox) hangLabels(vertex);
  }
  placeRows(rows);
  const width = fitFrame(group, rows);
  for (const vertex of rows.flat()) if (vertex.isBox) spreadArrows(vertex);
  const height = stackRows(rows, group.parent ? HEADER : 0);
  const ports = (row, side) => new Map(row.map((port) => [port[side][0].route.edge, port.x]));
  const [entries, exits] = [ports(rows[0], "below"), ports(rows.at(-1), "above")];
  const ends = rows[0].length ? rows[0] : rows.at(-1);
  return {
    x: 0,
    y: 0,
    width,
    height,
    spine: ends[ends.length >> 1]?.x ?? width / 2,
    entries,
    exits,
  };
}

/**
 * Returns the row of each child, counting from 1. A child is as high as it can be, so branches
 * start side by side. But a child with no inputs, and any chain that it starts, moves down to just
 * above its first use.
 */
function rankChildren(children, routes) {
  const nodes = new Map(
    children.map((child) => [child, { rank: 1, movesDown: true, targets: new Set() }]),
  );
  for (const route of routes) {
    for (const target of route.targets) {
      if (route.source) nodes.get(route.source).targets.add(nodes.get(target));
      else nodes.get(target).movesDown = false;
    }
  }
  const inOrder = [...nodes.values()];
  for (const { rank, movesDown, targets } of inOrder) {
    for (const target of targets) {
      target.rank = Math.max(target.rank, rank + 1);
      target.movesDown &&= movesDown && targets.size === 1;
    }
  }
  for (const node of inOrder.reverse()) {
    if (!node.movesDown || !node.targets.size) continue;
    node.rank = [...node.targets].reduce((least, { rank }) => Math.min(least, rank), Infinity) - 1;
  }
  return new Map([...nodes].map(([child, { rank }]) => [child, rank]));
}

/** Returns the vertices by row. The first and the last row hold the ports of the frame. */
function buildRows(group, routes, rectangles) {
  const ranks = rankChildren(group.children, routes);
  const lastRank = [...ranks.values()].reduce((a, b) => Math.max(a, b), 0) + 1;
  const rows = Array.from({ length: lastRank + 1 }, () => []);
  const children = new Map();
  for (const [part, rank] of ranks) children.set(part, newVertex(rank, part, rectangles.get(part)));
  const addPoint = (rank) => {
    const vertex = newVertex(rank, null, null);
    vertex.isLane = rank > 0 && rank < lastRank;
    rows[rank].push(vertex);
    return vertex;
  };
  for (const route of routes) {
    let trunk = route.source ? children.get(route.source) : addPoint(0);
    if (trunk.isBox) trunk.routes.push(route);
    const ends = [...route.targets].map((part) => children.get(part));
    if (route.leaves) ends.push(addPoint(lastRank));
    for (const end of ends.sort((a, b) => a.rank - b.rank)) {
      while (trunk.rank < end.rank - 1) trunk = connect(route, trunk, addPoint(trunk.rank + 1));
      connect(route, trunk, end);
    }
  }
  for (const vertex of children.values()) rows[vertex.rank].push(vertex);
  return rows;
}

/** Returns a vertex that extends `left` and `right` of its x. A child's x is at its spine. */
function newVertex(rank, part, rectangle) {
  const isBox = part !== null && !part.isOpen;
  const { spine = 0, width = 0, height = 0 } = rectangle ?? {};
  return {
    rank,
    part,
    rectangle,
    isBox,
    isLane: false,
    isOnLongestPath: false,
    routes: isBox ? [] : null,
    left: Math.round(spine),
    right: width - Math.round(spine),
    height,
    above: [],
    below: [],
    order: 0,
    barycentre: 0,
    column: null,
    shift: 0,
    x: 0,
    y: 0,
    row: null,
  };
}

/** Adds a segment of a route between two vertices, and returns the lower vertex. */
function connect(route, upper, lower) {
  const portOf = ({ part, rectangle, left }, side) =>
    part?.isOpen ? rectangle[side].get(route.edge) - left : 0;
  const [upperPort, lowerPort] = [portOf(upper, "exits"), portOf(lower, "entries")];
  const segment = { route, upper, lower, upperPort, lowerPort };
  for (const list of [route.segments, upper.below, lower.above]) list.push(segment);
  return lower;
}

/** Makes room under a box for a stem and a label for each of its edges, side by side. */
function hangLabels(vertex) {
  if (!vertex.routes.length) return;
  const routes = [...new Set([...vertex.below.map(({ route }) => route), ...vertex.routes])];
  const widths = routes.map(
    ({ edge }) => Math.max(...edge.label.map(({ text }) => textWidth(text))) + 3 * LABEL_GAP,
  );
  const fork = routes.length > 1 ? FORK : 0;
  const lines = Math.max(...routes.map(({ edge }) => edge.label.length));
  const hasResult = routes.some(({ edge }) => !edge.targets.length);
  vertex.height += fork + LINE * lines + 3 + (hasResult ? ARROW : 0);
  let port = -(sum(widths.slice(0, -1)) >> 1);
  vertex.left = Math.max(vertex.left, -port);
  routes.forEach((route, index) => {
    route.stem = { vertex, port, fork, width: widths[index] };
    port += widths[index];
  });
  vertex.right = Math.max(vertex.right, port - 2 * LABEL_GAP);
  for (const segment of vertex.below) segment.upperPort = segment.route.stem.port;
}

/** Shifts the rows into their frame, whose title stays left of its ports, and returns its width. */
function fitFrame(group, rows) {
  const vertices = rows.flat();
  if (!vertices.length) return 0;
  const title = group.parent ? textWidth(frameTitleOf(group)) + 16 : 0;
  let [left, right] = [rows[0].length ? rows[0][0].x - title : Infinity, -Infinity];
  for (const vertex of vertices) {
    left = Math.min(left, vertex.x - vertex.left - FRAME_PADDING);
    right = Math.max(right, vertex.x + vertex.right + FRAME_PADDING);
  }
  for (const vertex of vertices) vertex.x -= left;
  return Math.max(right - left, title);
}

/** Moves the arrows on a box apart, each toward where it comes from. */
function spreadArrows({ above, rectangle, x }) {
  const reach = Math.max(rectangle.spine - 16, 0) * (above.length > 1 ? 1 : 0.5);
  const step = Math.min(12, (2 * reach) / above.length);
  const startOf = ({ upper, upperPort }) => upper.x + upperPort - x;
  let least = -reach;
  above
    .sort((a, b) => startOf(a) - startOf(b))
    .forEach((segment, index) => {
      const most = reach - step * (above.length - 1 - index);
      segment.lowerPort = Math.round(Math.min(Math.max(startOf(segment), least), most));
      least = segment.lowerPort + step;
    });
}

/** Gives each row and vertex its y, and returns the total height. */
function stackRows(rows, header) {
  let top = 0;
  rows.forEach((vertices, rank) => {
    const height = vertices.reduce((most, x) => Math.max(most, x.height), rank ? 0 : header);
    const row = { top, bottom: top + height };
    let slant = 0;
    for (const vertex of vertices) {
      // A box with no inputs stays near what it feeds, even beside a tall frame.
      const isLow = vertex.part && !vertex.above.length && vertex.below.length;
      [vertex.row, vertex.y] = [row, isLow ? row.bottom - vertex.height : top];
      if (vertex.part) {
        vertex.rectangle.x = vertex.x - Math.round(vertex.rectangle.spine);
        vertex.rectangle.y = vertex.y;
      }
      for (const { lower, upperPort, lowerPort } of vertex.below) {
        slant = Math.max(slant, Math.abs(lower.x + lowerPort - vertex.x - upperPort));
      }
    }
    // An edge that goes far sideways needs more height to stay distinct from its neighbours.
    const gap = 13 + Math.round(Math.min(2 * Math.sqrt(slant), 120));
    top = row.bottom + (rank < rows.length - 1 ? gap : 0);
  });
  return top;
}
