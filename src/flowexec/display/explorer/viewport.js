// This file tracks which part of the drawing is in view, and handles drags, the wheel and pinches.

const LARGEST_SCALE = 4;
const READABLE_SCALE = 0.8;
const MARGIN = 16;
const LABEL_ROOM = 120; // Labels reach about this far to the right of their boxes.
const DRAG_THRESHOLD = 4; // A press that moves less than this is a click.

function clamp(value, least, most) {
  return Math.min(Math.max(value, least), most);
}

/** The pan and zoom. A point p of the drawing is at `p * scale + (x, y)` on the canvas. */
class Viewport {
  constructor(canvas, isEmbedded, onChange) {
    Object.assign(this, { canvas, isEmbedded, onChange, x: 0, y: 0, scale: 1 });
    this.drawing = { x: 0, y: 0, width: 0, height: 0 };
    this.pointers = new Map();
    this.hasDragged = false;
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.onPress(event));
    addEventListener("pointermove", (event) => this.onMove(event));
    addEventListener("pointerup", (event) => this.onRelease(event));
    addEventListener("pointercancel", (event) => this.onRelease(event));
  }

  get width() {
    return this.canvas.parentElement.clientWidth;
  }

  get height() {
    return this.canvas.parentElement.clientHeight;
  }

  /** Returns the rectangle of the drawing that is in view. */
  view() {
    const { x, y, width, height, scale } = this;
    return { x: -x / scale, y: -y / scale, width: width / scale, height: height / scale };
  }

  /** Returns where an event happened on the canvas. */
  pointOf({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }

  moveTo(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.onChange();
  }

  panBy(right, down) {
    this.moveTo(this.x + right, this.y + down);
  }

  zoomBy(factor, point = { x: this.width / 2, y: this.height / 2 }) {
    const least = Math.min(this.scaleToFit(), this.scale, 0.2);
    const scale = clamp(this.scale * factor, least, LARGEST_SCALE);
    const moved = (axis) => point[axis] + ((this[axis] - point[axis]) * scale) / this.scale;
    this.moveTo(moved("x"), moved("y"), scale);
  }

  scaleToFit() {
    const across = Math.max(this.width - 2 * MARGIN, 1) / this.drawing.width;
    return Math.min(across, Math.max(this.height - MARGIN, 1) / this.drawing.height, 1);
  }

  fit() {
    this.centre(this.drawing, this.scaleToFit());
  }

  /** Shows the drawing at a readable size, with the box `first` and those under it in view. */
  start(first, boxes) {
    const { width, height } = this.drawing;
    const [whole, across] = [this.scaleToFit(), (this.width - MARGIN) / width];
    const scale = whole >= READABLE_SCALE ? whole : clamp(across, READABLE_SCALE, 1);
    const isNearTop =
      (first.y + first.height) * scale < this.height || height * scale < this.height;
    const top = isNearTop ? 0 : first.y - MARGIN;
    let [left, right] = [0, width];
    if (scale > across) {
      // The widest row may be far below, so only the boxes of the first screen count.
      const shown = boxes.filter(({ y }) => y >= top && y < top + this.height / scale);
      left = shown.reduce((least, box) => Math.min(least, box.x), first.x);
      right = shown.reduce((most, box) => Math.max(most, box.x + box.width), first.x) + LABEL_ROOM;
    }
    this.moveTo((this.width - (left + right) * scale) / 2, -top * scale, scale);
    this.include(first);
  }

  /** Centres a rectangle. If it is too large, the place where the flow enters it is shown. */
  centre({ x, y, width, height, spine }, scale) {
    const middle = width * scale > this.width ? spine : width / 2;
    const top = Math.max((this.height - height * scale) / 2, MARGIN / 2);
    this.moveTo(this.width / 2 - (x + middle) * scale, top - y * scale, scale);
  }

  /** Pans by the least amount that brings a rectangle into view. */
  include({ x, y, width, height }) {
    const along = (offset, start, length, room) => {
      const toStart = MARGIN - start * this.scale;
      const toEnd = room - MARGIN - (start + length) * this.scale;
      return clamp(offset, Math.min(toStart, toEnd), Math.max(toStart, toEnd));
    };
    this.moveTo(along(this.x, x, width, this.width), along(this.y, y, height, this.height));
  }

  onWheel(event) {
    const isPinch = event.ctrlKey || event.metaKey; // A touchpad's pinch arrives with Ctrl.
    // A plain wheel is left to scroll the notebook.
    if (this.isEmbedded && !isPinch && !event.shiftKey) return;
    event.preventDefault();
    const unit = [1, 16, this.height][event.deltaMode];
    const [across, down] = [event.deltaX * unit, event.deltaY * unit];
    // Some systems turn the wheel's movement sideways while Shift is held.
    if (event.shiftKey) this.panBy(0, -(down || across));
    else if (Math.abs(across) > Math.abs(down)) this.panBy(-across, 0);
    else
      this.zoomBy(
        Math.exp(clamp(-down * (isPinch ? 0.01 : 0.002), -0.25, 0.25)),
        this.pointOf(event),
      );
  }

  onPress(event) {
    if (event.button !== 0) return;
    if (event.isPrimary) this.pointers.clear();
    this.hasDragged = this.pointers.size > 0;
    this.pointers.set(event.pointerId, this.pointOf(event));
  }

  onMove(event) {
    const before = this.pointers.get(event.pointerId);
    if (!before) return;
    if (!event.buttons) return this.onRelease(event); // The button went up outside the page.
    const now = this.pointOf(event);
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!this.hasDragged && distance(before, now) < DRAG_THRESHOLD) return;
    // Capturing any earlier would take a click away from the box under it.
    this.canvas.setPointerCapture(event.pointerId);
    this.canvas.classList.add("dragging");
    this.hasDragged = true;
    const other = [...this.pointers.values()].find((point) => point !== before);
    this.pointers.set(event.pointerId, now);
    this.panBy((now.x - before.x) / this.pointers.size, (now.y - before.y) / this.pointers.size);
    if (other && distance(before, other)) {
      const between = { x: (now.x + other.x) / 2, y: (now.y + other.y) / 2 };
      this.zoomBy(distance(now, other) / distance(before, other), between);
    }
  }

  onRelease(event) {
    this.pointers.delete(event.pointerId);
    if (!this.pointers.size) this.canvas.classList.remove("dragging");
  }
}
