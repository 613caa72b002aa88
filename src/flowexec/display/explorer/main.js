// This file starts the page, and applies clicks and keys to the graph, the view and the panel.

const ZOOM_STEP = 1.25;
const PAN_STEP = 80;

class Page {
  constructor(content) {
    this.graph = new Graph(content);
    this.selected = null;
    this.hovered = null; // This is the edge under the pointer.
    this.matched = new Set(); // the matches of the search, and the groups around them
    this.found = new Set(); // the matches alone
    this.canvas = byId("canvas");
    const isEmbedded = window.parent !== window;
    document.body.classList.toggle("embedded", isEmbedded);
    this.painter = new Painter(byId("scene"), (part, edge) => this.marksOf(part, edge));
    this.viewport = new Viewport(this.canvas, isEmbedded, () => this.paint());
    this.search = new Search(
      this.graph.parts,
      (x) => this.onFound(x),
      (x) => this.goTo(x),
    );
    this.layOut();
    this.listen();
    // A notebook may load the page while its cell is hidden, so the start waits for a size.
    let hasStarted = false;
    new ResizeObserver(() => {
      if (hasStarted) return this.paint();
      if (!this.viewport.width || !this.viewport.height) return;
      hasStarted = true;
      this.start(this.graph.parts[content.first]);
      if (content.centre !== null) this.goTo(this.graph.parts[content.centre]);
    }).observe(byId("stage"));
    if (!isEmbedded) this.canvas.focus({ focusVisible: false });
  }

  listen() {
    const { viewport, canvas } = this;
    const buttons = {
      "zoom-in": () => viewport.zoomBy(ZOOM_STEP),
      "zoom-out": () => viewport.zoomBy(1 / ZOOM_STEP),
      "actual-size": () => viewport.zoomBy(1 / viewport.scale),
      fit: () => viewport.fit(),
      "open-all": () => this.openAll(),
      "close-all": () => this.closeAll(),
      "show-panel": () => showPanel(byId("panel").hidden),
      "show-graph": () => showSummary(false),
      "show-summary": () => showSummary(true),
    };
    for (const [id, action] of Object.entries(buttons)) byId(id).addEventListener("click", action);
    canvas.addEventListener("click", (event) => this.onClick(event));
    canvas.addEventListener("pointerover", (event) =>
      this.hover(this.painter.shapeAt(event.target)),
    );
    canvas.addEventListener("pointerleave", () => this.hover(null));
    addEventListener("keydown", (event) => this.onKey(event));
  }

  layOut() {
    this.layout = layOut(this.graph);
    this.painter.setLayout(this.layout);
    this.viewport.drawing = this.rectangleOf(this.graph.root);
  }

  rectangleOf(part) {
    return this.layout.rectangles.get(part);
  }

  paint() {
    const { x, y, scale } = this.viewport;
    byId("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    byId("actual-size").textContent = scale < 0.01 ? "<1%" : `${Math.round(scale * 100)}%`;
    this.painter.paint(this.viewport.view(), scale);
  }

  /** Scrolls to the box `first`, or to the top of the drawing if none is given. */
  start(first) {
    const boxes = this.layout.visible.filter((part) => !part.isOpen);
    const rectangles = boxes.map((box) => this.rectangleOf(box)).sort((a, b) => a.y - b.y);
    const isTop = !first || first === boxes[0];
    if (boxes.length)
      this.viewport.start(isTop ? rectangles[0] : this.rectangleOf(first), rectangles);
    else this.viewport.moveTo(0, 0);
  }

  /** Returns the CSS classes that a part or an edge should have now, as {name: isOn}. */
  marksOf(part, edge) {
    const { selected } = this;
    if (part) {
      const matches = part.isOpen ? this.found : this.matched;
      return { selected: part === selected, match: matches.has(part) };
    }
    const crosses = (target) => contains(selected, target) !== contains(selected, edge.source);
    return { lit: selected !== null && edge.targets.some(crosses), hovered: edge === this.hovered };
  }

  hover(shape) {
    const edge = shape?.route?.edge ?? null;
    if (edge === this.hovered) return;
    this.hovered = edge;
    this.painter.mark();
  }

  select(part) {
    this.selected = part;
    if (part) this.canvas.setAttribute("aria-activedescendant", `part-${part.index}`);
    else this.canvas.removeAttribute("aria-activedescendant");
    this.painter.mark();
    showDetails(this.graph, part, {
      goTo: (other) => this.goTo(other),
      toggle: (group) => this.toggleInView(group),
    });
  }

  /** Opens the groups around a part, selects it, and puts it in the middle at a readable size. */
  goTo(part) {
    showSummary(false);
    const closed = groupsAround(part).filter((group) => !group.isOpen);
    for (const group of closed) group.isOpen = true;
    if (closed.length) this.layOut();
    const { scale } = this.viewport;
    this.viewport.centre(this.rectangleOf(part), scale < READABLE_SCALE ? 1 : scale);
    this.select(part);
  }

  /** Lays out again, keeping a part in place on the screen, and under `point` if one is given. */
  layOutAround(part, point) {
    const { x, y, scale } = this.viewport;
    const before = this.rectangleOf(part);
    this.layOut();
    const after = this.rectangleOf(part);
    let left = x + (before.x + before.spine - after.spine) * scale;
    if (point) left = clamp(left, point.x - (after.width - 8) * scale, point.x - 8 * scale);
    this.viewport.moveTo(left - after.x * scale, y + (before.y - after.y) * scale);
  }

  toggle(group, point) {
    if (group.isOpen) group.isOpen = false;
    else this.graph.open(group);
    this.layOutAround(group, point);
    this.select(group);
  }

  /** Toggles a group from a key or the panel, when its title may be far out of view. */
  toggleInView(group) {
    this.toggle(group);
    this.bringIntoView(group);
  }

  bringIntoView(part) {
    const rectangle = this.rectangleOf(part);
    this.viewport.include(part.isOpen ? { ...rectangle, height: HEADER } : rectangle);
  }

  openAll() {
    const view = this.viewport.view();
    const inView = [this.selected, ...this.layout.visible.slice(1)].filter(
      (part) => part && encloses(view, { ...this.rectangleOf(part), height: 0 }),
    );
    this.graph.setAllOpen(true);
    if (inView.length) this.layOutAround(inView[0]);
    else this.startAgain();
    this.select(this.selected);
  }

  closeAll() {
    this.graph.setAllOpen(false);
    this.startAgain();
    this.select(this.selected && this.graph.shownAs(this.selected));
  }

  startAgain() {
    this.layOut();
    this.start();
  }

  onFound(parts) {
    this.found = new Set(parts);
    this.matched = new Set(parts.flatMap((part) => [part, ...groupsAround(part)]));
    this.painter.mark();
    if (byId("found").hidden) return;
    showSummary(false);
    showPanel(true);
  }

  onClick(event) {
    // The second click of a double click would land on whatever the first one put there.
    if (this.viewport.hasDragged || event.detail > 1) return;
    const shape = this.painter.shapeAt(event.target);
    const part = shape?.part;
    if (part?.children.length && (!part.isOpen || event.target.closest(".header"))) {
      this.toggle(part, this.viewport.pointOf(event));
    } else {
      this.select(part ?? shape?.route.edge.source ?? null);
    }
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const action = this.actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Returns the function that a key press should run, if there is one. */
  actionOf({ key, shiftKey, target }) {
    const { viewport, search, selected } = this;
    if (key === "Escape") {
      return () => {
        if (target === search.input || !selected) search.clear();
        else this.select(null);
        this.canvas.focus({ preventScroll: true });
      };
    }
    if (target === search.input) return null;
    if (key === "/") return () => (search.input.focus(), search.input.select());
    if (byId("graph").inert) return null;
    const anywhere = {
      "+": () => viewport.zoomBy(ZOOM_STEP),
      "=": () => viewport.zoomBy(ZOOM_STEP),
      "-": () => viewport.zoomBy(1 / ZOOM_STEP),
      0: () => viewport.fit(),
      1: () => viewport.zoomBy(1 / viewport.scale),
    };
    if (key in anywhere || target !== this.canvas) return anywhere[key];
    const way = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[
      key
    ];
    if (way && shiftKey) return () => viewport.panBy(way[0] * PAN_STEP, way[1] * PAN_STEP);
    const toggle = () => selected?.children.length && this.toggleInView(selected);
    return {
      ArrowDown: () => this.step(1),
      ArrowUp: () => this.step(-1),
      ArrowRight: () => (selected?.isOpen ? this.step(1) : toggle()),
      ArrowLeft: () => (selected?.isOpen ? toggle() : this.moveSelection(selected?.parent)),
      Enter: toggle,
      " ": toggle,
      PageDown: () => viewport.panBy(0, -0.8 * viewport.height),
      PageUp: () => viewport.panBy(0, 0.8 * viewport.height),
      Home: () => this.start(),
    }[key];
  }

  /** Selects the next or the previous visible part, in the order of the flow. */
  step(direction) {
    const { visible } = this.layout;
    this.moveSelection(visible[this.selected ? visible.indexOf(this.selected) + direction : 1]);
  }

  moveSelection(part) {
    if (!part?.parent) return;
    this.bringIntoView(part);
    this.select(part);
  }
}

function showPanel(isShown) {
  byId("panel").hidden = !isShown;
  byId("show-panel").setAttribute("aria-pressed", isShown);
}

function showSummary(isShown) {
  byId("summary").hidden = !isShown;
  byId("graph").inert = isShown;
  byId("show-summary").setAttribute("aria-pressed", isShown);
  byId("show-graph").setAttribute("aria-pressed", !isShown);
}

try {
  byId("status").textContent = "";
  const { graph } = new Page(await readContent(byId("content").textContent));
  if (!graph.root.children.length) byId("status").textContent = "An empty graph.";
} catch (error) {
  byId("status").textContent = `The graph could not be drawn: ${error}`;
  throw error;
}
