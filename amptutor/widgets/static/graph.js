// The explorer's canvas: a film's cards under a camera, worked by mouse, touch or keyboard.

const READABLE_SCALE = 0.8; // Titles are 10 pixels high at this scale.
const LEGIBLE_SCALE = 0.55;
const SMALLEST_OVERVIEW = 0.3; // Columns side by side can still be told apart.
const MARGIN = 10;

/** Like `replaceChildren`, but children that stay are not touched. */
function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

class GraphCanvas {
  /** `act(action, details)` asks the kernel for something. */
  constructor(act) {
    this.act = act;
    this.camera = { x: 0, y: 0, scale: 1 };
    this.world = svg("g", { class: "amp-world" });
    this.element = html(
      "div",
      { class: "amp-canvas", tabindex: 0, role: "application", "aria-label": "The colored graph" },
      svg("svg", {}, this.world),
      (this.callout = html("p", { class: "amp-callout", "aria-hidden": true, hidden: "" })),
    );
    this.drawn = new Map();
    this.cards = new Map();
    this.boxes = new Map();
    this.links = [];
    this.listen();
    // A notebook builds a view before it has a place on the page, and so before it has a size.
    this.observer = new ResizeObserver(() => this.resize());
    this.observer.observe(this.element);
  }

  /** What was in the middle stays there when, say, the file browser opens. */
  resize() {
    const [width] = this.viewport;
    if (!width) return; // Its tab is hidden.
    const growth = width - (this.width ?? width);
    this.width = width;
    if (this.isTouched) this.pan(growth / 2, 0);
    else this.open();
  }

  /** Draws a film. The first of `anchors` that is in both films keeps its place on the screen. */
  draw(film, anchors) {
    const before = this.boxes;
    this.film = film;
    this.boxes = new Map([...film.frames, ...film.cards].map((item) => [item.key, item.box]));
    // A what-if changes few of the parts, and the page need not lay the others out again.
    const known = this.drawn;
    this.drawn = new Map();
    const once = (part, draw) => {
      const text = JSON.stringify(part);
      this.drawn.set(text, known.get(text) ?? draw(part));
      return this.drawn.get(text);
    };
    this.cards = new Map(film.cards.map((card) => [card.key, once(card, drawCard)]));
    this.links = withCastSpots(film).map((link) => ({ ...link, ...once(link, drawLink) }));
    const frames = film.frames.map((frame) => once(frame, drawFrame));
    const layers = [
      frames.map((frame) => frame.element),
      this.links.map((link) => link.element),
      frames.map((frame) => frame.heading),
      [...this.cards.values()].map((card) => card.element),
      this.links.map((link) => link.cast).filter(Boolean),
    ];
    layers.forEach((elements, index) =>
      setChildren(this.world.children[index] ?? this.world.appendChild(svg("g")), elements),
    );

    const anchor = anchors.find((key) => before.has(key) && this.boxes.has(key));
    if (!anchor) return this.open();
    const [old, now] = [before.get(anchor), this.boxes.get(anchor)];
    const { x, y, scale } = this.camera;
    const shift = old[0] + old[2] / 2 - now[0] - now[2] / 2;
    if (shift || old[1] !== now[1]) this.look(x + shift * scale, y + (old[1] - now[1]) * scale, scale);
  }

  showStep(step) {
    this.world.classList.toggle("amp-unfinished", !this.film.steps[step].isFinished);
    for (const card of this.cards.values()) card.show(step);
  }

  highlight({ selected, lit, matches, details }) {
    const [path, found] = [new Set(lit), new Set(matches)];
    this.world.classList.toggle("amp-has-path", path.size > 1);
    for (const [key, { element }] of this.cards) {
      element.classList.toggle("amp-selected", key === selected);
      element.classList.toggle("amp-lit", path.has(key));
      element.classList.toggle("amp-found", found.has(key));
    }
    for (const { element, source, target } of this.links) {
      element.classList.toggle("amp-lit", path.has(source) && path.has(target));
    }
    this.selected = selected;
    this.callout.textContent = details?.reason ?? "";
    this.placeCallout();
  }

  /** Where the panel lies under the graph, the reason is repeated beside the selected card. */
  placeCallout() {
    const box = this.boxes.get(this.selected);
    this.callout.hidden = !box || !this.callout.textContent;
    if (this.callout.hidden) return;
    const { y, scale } = this.camera;
    const [top, height] = [y + box[1] * scale, this.callout.offsetHeight];
    const below = top + box[3] * scale + 10;
    this.callout.style.top = `${below + height < this.inSight[1][1] ? below : top - height - 10}px`;
  }

  /** For each axis, the part of the canvas that the page's scrolling has not taken out of sight. */
  get inSight() {
    const own = this.element.getBoundingClientRect();
    let [top, bottom] = [Math.max(own.top, 0), Math.min(own.bottom, innerHeight)];
    for (let outer = this.element.parentElement; outer; outer = outer.parentElement) {
      if (outer === document.body || getComputedStyle(outer).overflowY === "visible") continue;
      const box = outer.getBoundingClientRect();
      [top, bottom] = [Math.max(top, box.top), Math.min(bottom, box.bottom)];
    }
    const [width, height] = this.viewport;
    return [[0, width], bottom - top > 100 ? [top - own.top, bottom - own.top] : [0, height]];
  }

  get viewport() {
    return [this.element.clientWidth, this.element.clientHeight];
  }

  /** The scales at which the graph's width and its height would just fit. */
  get fits() {
    return this.viewport.map((room, axis) => (room - 2 * MARGIN) / this.film.size[axis]);
  }

  /** All of the graph if it can be read that way, and else its top. Columns all show. */
  open() {
    if (!this.film || !this.viewport[0]) return;
    const [across, down] = this.fits;
    const isLong = down < 0.6 * READABLE_SCALE; // Shrinking it would not show much more of it.
    const scale = Math.max(Math.min(across, isLong ? 1 : down, 1.15), READABLE_SCALE);
    const hasColumns = this.film.frames.some((frame) => frame.kind === "column");
    const isOverview = hasColumns && across < scale && across >= SMALLEST_OVERVIEW;
    this.center(isOverview ? across : scale);
    this.showSelected({ zooms: false, within: this.viewport.map((size) => [0, size]) });
    this.centerSelected();
    this.isTouched = false;
  }

  /** Across a graph too wide for the canvas, as far as that leaves no empty margin. */
  centerSelected() {
    const [box, { y, scale }, [room]] = [this.boxes.get(this.selected), this.camera, this.viewport];
    const leftmost = room - MARGIN - this.film.size[0] * scale;
    if (!box || leftmost >= MARGIN) return;
    this.look(Math.min(Math.max(room / 2 - (box[0] + box[2] / 2) * scale, leftmost), MARGIN), y, scale);
  }

  fit() {
    this.center(Math.min(...this.fits, 1.15));
  }

  center(scale) {
    const slack = (axis) => (this.viewport[axis] - this.film.size[axis] * scale) / 2;
    this.look(Math.max(slack(0), MARGIN), Math.max(slack(1), MARGIN), scale);
  }

  zoom(factor, [aroundX, aroundY] = this.viewport.map((size) => size / 2)) {
    const { x, y, scale } = this.camera;
    const smallest = Math.min(...this.fits, 0.3);
    const ratio = Math.min(Math.max(scale * factor, smallest), 3) / scale;
    this.look(aroundX - (aroundX - x) * ratio, aroundY - (aroundY - y) * ratio, scale * ratio);
  }

  pan(dx, dy) {
    this.look(this.camera.x + dx, this.camera.y + dy, this.camera.scale);
  }

  /** Enlarges a card that was clicked while too small to read. It stays under the pointer. */
  magnifySelected() {
    const [box, { x, y, scale }] = [this.boxes.get(this.selected), this.camera];
    if (!box || scale >= LEGIBLE_SCALE) return;
    this.zoom(READABLE_SCALE / scale, [x, y].map((offset, axis) => offset + (box[axis] + box[axis + 2] / 2) * scale));
    this.showSelected({ zooms: false });
  }

  /** Moves no more than it must to show a frame, or the start of one that is too large. */
  showFrame(key) {
    const [box, { scale }] = [this.boxes.get(key), this.camera];
    if (!box) return;
    const [x, y] = [this.camera.x, this.camera.y].map((offset, axis) => {
      const [[from, to], start] = [this.inSight[axis], box[axis] * scale];
      return Math.max(Math.min(offset, to - MARGIN - start - box[axis + 2] * scale), from + MARGIN - start);
    });
    this.look(x, y, scale);
  }

  /** Brings the selected card into sight, and with `zooms` to a size at which it can be read. */
  showSelected({ zooms, within = this.inSight }) {
    const box = this.boxes.get(this.selected);
    if (!box || !this.viewport[0]) return;
    const isTiny = zooms && this.camera.scale < READABLE_SCALE - 0.01;
    const scale = isTiny ? READABLE_SCALE : this.camera.scale;
    const [x, y] = [this.camera.x, this.camera.y].map((offset, axis) => {
      const [[from, to], start, size] = [within[axis], box[axis] * scale, box[axis + 2] * scale];
      const fits = !isTiny && offset + start >= from && offset + start + size <= to;
      return fits ? offset : (from + to - size) / 2 - start;
    });
    const slack = this.viewport[0] - this.film.size[0] * scale;
    this.look(y !== this.camera.y && slack > 0 ? slack / 2 : x, y, scale);
  }

  look(x, y, scale) {
    // Some of the graph always stays in sight.
    [x, y] = [x, y].map((offset, axis) =>
      Math.min(Math.max(offset, 80 - this.film.size[axis] * scale), this.viewport[axis] - 80),
    );
    this.camera = { x, y, scale };
    this.isTouched = true;
    this.world.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.placeCallout();
  }

  listen() {
    const on = (name, handler) => this.element.addEventListener(name, handler, { passive: false });
    let drag = null;
    on("pointerdown", (event) => {
      if (event.button === 0) drag = { x: event.clientX, y: event.clientY, target: event.target };
    });
    on("pointermove", (event) => {
      if (!drag || !event.buttons) return;
      const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
      if (drag.target && Math.hypot(dx, dy) < 4) return; // Still a click.
      this.element.setPointerCapture(event.pointerId);
      drag = { x: event.clientX, y: event.clientY };
      this.pan(dx, dy);
    });
    on("pointerup", () => {
      if (drag?.target) this.click(drag.target);
      drag = null;
    });
    on("dblclick", (event) => {
      const key = event.target.closest(".amp-node")?.dataset.key;
      if (key) this.act("unfold", { key });
    });
    on("wheel", (event) => {
      // The plain wheel scrolls the page, until a click has made the graph the reader's business.
      const { left, top } = this.element.getBoundingClientRect();
      const before = this.world.getAttribute("transform");
      if (event.ctrlKey || event.metaKey) {
        const factor = Math.exp(-Math.max(-40, Math.min(event.deltaY, 40)) / 160);
        this.zoom(factor, [event.clientX - left, event.clientY - top]);
        event.preventDefault();
      } else if (document.activeElement === this.element && this.hides(event)) {
        this.pan(-event.deltaX, -event.deltaY);
        if (this.world.getAttribute("transform") !== before) event.preventDefault();
      }
    });
    on("keydown", (event) => this.press(event));
  }

  /** Whether there is more of the graph to see in the direction of a wheel's turn. */
  hides({ deltaX, deltaY }) {
    const { x, y, scale } = this.camera;
    const axis = Math.abs(deltaX) > Math.abs(deltaY) ? 0 : 1;
    const [offset, delta] = axis ? [y, deltaY] : [x, deltaX];
    return delta < 0 ? offset < 0 : offset + this.film.size[axis] * scale > this.viewport[axis];
  }

  click(target) {
    const { fold, unfold } = target.closest("[data-fold], [data-unfold]")?.dataset ?? {};
    if (fold) this.act("fold", { key: fold });
    else if (unfold) this.act("unfold", { key: unfold });
    else this.act("select", { key: target.closest(".amp-node")?.dataset.key ?? null });
  }

  press(event) {
    const pan = (dx, dy) => () => this.pan(dx, dy);
    const arrows = event.shiftKey
      ? { ArrowDown: pan(0, -80), ArrowUp: pan(0, 80), ArrowLeft: pan(80, 0), ArrowRight: pan(-80, 0) }
      : {
          ArrowDown: () => this.act("move", { by: 1 }),
          ArrowUp: () => this.act("move", { by: -1 }),
          ArrowLeft: () => this.act("fold"),
          ArrowRight: () => this.act("unfold"),
          Enter: () => this.act("unfold"),
        };
    const action = {
      ...arrows,
      Escape: () => this.act("select", { key: null }),
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
