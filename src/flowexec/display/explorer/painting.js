// This file paints a layout as SVG. Only shapes in or near the view get elements, so a large graph
// costs little more than a small one.

// Below this scale, text could not be read, so it is left out.
const SMALLEST_TEXT_SCALE = 0.3;
const MOST_HOVER_LINES = 8;

class Painter {
  /** `marksOf` returns which classes a part or an edge has now, such as {selected: true}. */
  constructor(scene, marksOf) {
    this.scene = scene;
    this.marksOf = marksOf;
    this.shapeOf = new WeakMap(); // This maps each element to its shape.
    this.painted = [];
  }

  setLayout({ visible, rectangles, routes }) {
    const shapeOf = (part) => ({ part, ...rectangles.get(part) });
    const parts = visible.slice(1);
    // Frames lie under the edges, and the edges under the boxes.
    this.shapes = [
      ...parts.filter((part) => part.isOpen).map(shapeOf),
      ...routes.map((route) => routeShape(route, rectangles.get(route.group))),
      ...parts.filter((part) => !part.isOpen).map(shapeOf),
    ];
    this.region = null;
  }

  /** Makes sure that everything within `view`, a rectangle of the drawing, is painted. */
  paint(view, scale) {
    const isFar = scale < SMALLEST_TEXT_SCALE;
    const isStale = !this.region || isFar !== this.isFar || this.region.width > 4 * view.width;
    if (isStale || !encloses(this.region, view)) {
      const { x, y, width, height } = view;
      this.region = { x: x - width / 2, y: y - height / 2, width: 2 * width, height: 2 * height };
      this.isFar = isFar;
      this.scene.ownerSVGElement.classList.toggle("far", isFar);
      this.painted = this.shapes.filter((shape) => overlap(shape, this.region));
      const elements = document.createDocumentFragment();
      for (const shape of this.painted) elements.append(this.elementOf(shape));
      this.scene.replaceChildren(elements);
      this.mark();
    }
    if (!isFar)
      for (const shape of this.painted) if (shape.part?.isOpen) keepTitleInView(shape, view);
  }

  elementOf(shape) {
    if (!shape.element || shape.isFar !== this.isFar) {
      const paint = shape.route ? paintRoute : shape.part.isOpen ? paintFrame : paintBox;
      shape.isFar = this.isFar;
      shape.element = paint(shape);
      this.shapeOf.set(shape.element, shape);
    }
    return shape.element;
  }

  /** Updates the CSS classes of the painted elements. */
  mark() {
    for (const { element, part, route } of this.painted) {
      const marks = this.marksOf(part, route?.edge);
      for (const name in marks) element.classList.toggle(name, marks[name]);
    }
  }

  /** Returns the shape that an element belongs to, which has a `part` or a `route`. */
  shapeAt(element) {
    return this.shapeOf.get(element.closest("#scene > g"));
  }
}

function overlap(a, b) {
  return (
    a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height
  );
}

function encloses(outer, inner) {
  const [right, bottom] = [outer.x + outer.width, outer.y + outer.height];
  return (
    outer.x <= inner.x &&
    outer.y <= inner.y &&
    inner.x + inner.width <= right &&
    inner.y + inner.height <= bottom
  );
}

function textAt(x, top, text, look = "") {
  return svgElement("text", { x, y: top + 11, class: look }, [text]);
}

function partElement({ part, x, y }, look, children) {
  const attributes = {
    id: `part-${part.index}`,
    class: look,
    transform: `translate(${x} ${y})`,
    role: "treeitem",
    "aria-label": part.name,
    "aria-level": groupsAround(part).length + 1,
  };
  if (part.children.length) attributes["aria-expanded"] = part.isOpen;
  return svgElement("g", attributes, [svgElement("title", {}, [part.name]), ...children]);
}

function paintBox(shape) {
  const { part } = shape;
  const marks = part.tags.map(([mark]) => mark);
  const stack = part.children.length ? STACK : 0;
  const [width, height] = [shape.width - stack, shape.height - stack];
  const rx = marks.includes("async") && !stack ? 13 : 4;
  const pieces = [svgElement("rect", { class: "outline", width, height, rx })];
  if (stack) {
    const d = `M${width} 4q4 0 4 4v${height - 8}q0 4-4 4h${8 - width}q-4 0-4-4`;
    pieces.push(svgElement("path", { class: "stack", d }));
  }
  if (part.share !== null) {
    const length = Math.max(Math.round((width - 8) * part.share), 1);
    const bar = { class: "share", x: 4, y: height - BAR - 2, width: length, height: BAR, rx: 2 };
    pieces.push(svgElement("rect", bar));
  }
  if (!shape.isFar) pieces.push(...boxTexts(part, width / 2));
  return partElement(shape, ["box", ...marks, ...(part.isEnd ? ["end"] : [])].join(" "), pieces);
}

function boxTexts(part, middle) {
  const lines = part.lines.map((line, row) =>
    textAt(middle, BOX_TOP + LINE * (row + 1), line, "line"),
  );
  const widths = tagWidths(part);
  const y = BOX_TOP + LINE * (lines.length + 1) + 2;
  const tags = part.tags.map(([mark, word], index) => {
    const [x, room] = [middle - sum(widths) / 2 + sum(widths.slice(0, index)), widths[index]];
    return svgElement("g", { class: `tag ${mark}` }, [
      svgElement("rect", { x: x + 2, y, width: room - 4, height: LINE - 1, rx: 7 }),
      textAt(x + room / 2, y - 1, word),
    ]);
  });
  return [textAt(middle, BOX_TOP, titleOf(part), "title"), ...lines, ...tags];
}

function paintFrame(shape) {
  const { part, width, height } = shape;
  const header = svgElement("g", { class: "header" }, [
    svgElement("rect", { width, height: HEADER, rx: 8 }),
  ]);
  if (!shape.isFar) header.append((shape.title = textAt(8, 4, frameTitleOf(part), "title")));
  const outline = svgElement("rect", { class: "outline", width, height, rx: 8 });
  return partElement(shape, groupsAround(part).length % 2 ? "frame even" : "frame", [
    outline,
    header,
  ]);
}

function keepTitleInView({ part, title, x, width }, view) {
  const room = width - textWidth(frameTitleOf(part)) - 16;
  title.setAttribute("x", 8 + Math.max(Math.min(view.x - x, room), 0));
}

/** Returns the shape of a route, with bounds that include its label. */
function routeShape(route, origin) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  const include = (x, y) => {
    [left, right] = [Math.min(left, x), Math.max(right, x)];
    [top, bottom] = [Math.min(top, y), Math.max(bottom, y)];
  };
  for (const { upper, lower, upperPort, lowerPort } of route.segments) {
    include(upper.x + upperPort, upper.y);
    include(lower.x + lowerPort, lower.y);
  }
  if (route.stem) {
    const { vertex, port, width } = route.stem;
    include(vertex.x, vertex.y);
    include(vertex.x + port, vertex.y);
    include(vertex.x + port + width, vertex.y + vertex.height);
  }
  const [x, y] = [origin.x + left, origin.y + top];
  return { route, origin, x, y, width: right - left, height: bottom - top };
}

function paintRoute({ route, origin, isFar }) {
  const { tensors, label } = route.edge;
  const { d, tips } = traceRoute(route);
  const pieces = [svgElement("path", { class: "stroke", d })];
  if (!isFar) {
    const heads = tips.map(([x, y]) => `M${x} ${y}l-3.5 ${-ARROW}h7z`).join("");
    pieces.push(
      svgElement("title", {}, [hoverText(tensors)]),
      svgElement("path", { class: "reach", d }),
      svgElement("path", { class: "heads", d: heads }),
      ...(route.stem ? labelTexts(route.stem, label) : []),
    );
  }
  const look = !tensors.length ? "control" : label.some((line) => line.isUnknown) ? "unknown" : "";
  const transform = `translate(${origin.x} ${origin.y})`;
  return svgElement("g", { class: `edge ${look}`, transform, "aria-hidden": true }, pieces);
}

/** Returns the path of a route, and the tips of its arrows. It slants only between the rows. */
function traceRoute({ stem, segments }) {
  const tips = [];
  let [d, penX, penY] = ["", NaN, NaN];
  const stroke = (x0, y0, x1, y1) => {
    if (x0 !== penX || y0 !== penY) d += `M${x0} ${y0}`;
    const half = (y0 + y1) / 2;
    d += x0 === x1 ? `V${y1}` : `C${x0} ${half} ${x1} ${half} ${x1} ${y1}`;
    [penX, penY] = [x1, y1];
  };
  if (stem) {
    const { vertex, port, fork } = stem;
    const [x, y, reach] = [
      vertex.x + port,
      vertex.y + vertex.rectangle.height,
      vertex.rectangle.spine - 10,
    ];
    if (fork) stroke(vertex.x + Math.min(Math.max(port, -reach), reach), y, x, y + fork);
    stroke(x, y + fork, x, vertex.y + vertex.height - (segments.length ? 0 : ARROW));
    if (!segments.length) tips.push([x, vertex.y + vertex.height]);
  }
  let previous = null;
  for (const { upper, lower, upperPort, lowerPort } of segments) {
    const [x0, x1, turn] = [upper.x + upperPort, lower.x + lowerPort, lower.y - ARROW];
    if (upper !== previous) stroke(x0, upper.y + upper.height, x0, upper.row.bottom);
    previous = upper;
    stroke(x0, upper.row.bottom, x1, turn);
    if (lower.isBox) tips.push([x1, lower.y]);
    else stroke(x1, turn, x1, lower.y);
  }
  return { d, tips };
}

function labelTexts({ vertex, port, fork }, label) {
  const x = vertex.x + port + LABEL_GAP;
  return label.flatMap(({ text, isUnknown }, row) => {
    const y = vertex.y + vertex.rectangle.height + fork + 3 + LINE * row;
    const tint = {
      class: "tint",
      x: x - 2,
      y,
      width: textWidth(text) + 4,
      height: LINE - 1,
      rx: 3,
    };
    return [...(isUnknown ? [svgElement("rect", tint)] : []), textAt(x, y, text)];
  });
}

function hoverText(tensors) {
  if (!tensors.length) return "a control input: it only sets the order";
  const lines = tensors.slice(0, MOST_HOVER_LINES).map(({ name, type }) => `${name}  ${type}`);
  const rest = tensors.length - lines.length;
  return [...lines, ...(rest ? [`and ${numbers.format(rest)} more`] : [])].join("\n");
}
