// One panel of the dashboard: a quantity against the step, for any number of curves.

const HEIGHT = 190;
const MARGIN = { left: 52, right: 18, top: 6, bottom: 36 };

// Shapes tell the kinds of skip apart, and dashes tell apart curves that lie on each other.
const MARKS = {
  calibrating: "m-4,-3h8l-4,7z",
  probing: "m-3.2,0a3.2,3.2 0 1 0 6.4,0a3.2,3.2 0 1 0 -6.4,0z",
  stuck: "m0,-1.6l2.6,-2.6l1.6,1.6l-2.6,2.6l2.6,2.6l-1.6,1.6l-2.6,-2.6l-2.6,2.6l-1.6,-1.6l2.6,-2.6l-2.6,-2.6l1.6,-1.6z",
  injected: "m0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z",
  diverging: "m-4,3h8l-4,-7z",
  nonfinite: "m-0.8,-4h1.6v8h-1.6z",
};
const DASHES = ["none", "8 3", "2.5 2.5", "10 3 2.5 3"];

class Chart {
  /** `panel` has the field, title and axis; `skipKinds` names the kinds of skip, from kind 1. */
  constructor(panel, skipKinds, height = HEIGHT) {
    this.height = height;
    this.panel = panel;
    this.skipKinds = skipKinds;
    this.note = html("span", { class: "amp-muted" });
    this.drawing = svg("g");
    this.cursor = svg("g", { class: "amp-cursor" });
    this.plot = svg("svg", { height, "aria-hidden": true }, this.drawing, this.cursor);
    const caption = html("figcaption", {}, html("b", {}, panel.title), this.note);
    this.element = html("figure", { class: "amp-chart", "data-field": panel.field }, caption, this.plot);
  }

  /** `fixedAxis` is for a panel whose range does not follow from its curves. */
  draw(curves, firstStep, lastStep, width, fixedAxis = null) {
    const { field, axis, noisy } = this.panel;
    const [left, right] = [MARGIN.left, width - MARGIN.right];
    const [top, bottom] = [MARGIN.top, this.height - MARGIN.bottom];
    const steps = linearAxis(firstStep, lastStep, { count: (right - left) / 75, whole: true });
    const values = fixedAxis ?? fitAxis(axis, curves.map((curve) => curve.rows[field]));
    const inset = 6; // So that the marks of the first steps clear the axis.
    this.x = (step) => left + inset + steps.place(step) * (right - left - inset);
    this.y = (value) => (Number.isFinite(value) ? bottom - values.place(value) * (bottom - top) : top + 4);
    this.stepAt = (x) => firstStep + ((x - left - inset) / (right - left - inset)) * (lastStep - firstStep);

    const parts = [];
    for (const [value, label] of values.ticks) {
      const y = this.y(value);
      parts.push(svg("path", { class: "amp-grid", d: `M${left},${y}H${right}` }));
      parts.push(svg("text", { class: "amp-y-tick", x: left - 6, y: y + 4 }, label));
    }
    for (const [step, label] of steps.ticks) {
      const x = this.x(step);
      parts.push(svg("path", { class: "amp-grid", d: `M${x},${top}V${bottom}` }));
      parts.push(svg("text", { x, y: bottom + 15 }, label));
    }
    parts.push(svg("path", { class: "amp-axis", d: `M${left},${top}V${bottom}H${right}` }));
    parts.push(svg("text", { x: (left + right) / 2, y: this.height - 6 }, "step"));
    // Layer by layer, so that no curve's noise covers another's mean or marks.
    const averaged = noisy ? curves.filter((curve) => curve.window > 1) : [];
    const noise = averaged.map((curve) => this.line(curve, curve.rows, "amp-noise"));
    parts.push(svg("g", { "stroke-opacity": 0.3 / Math.sqrt(curves.length) }, ...noise));
    for (const curve of curves) {
      parts.push(this.line(curve, averaged.includes(curve) ? curve.means : curve.rows, "amp-line"));
    }
    parts.push(...curves.flatMap((curve) => this.marks(curve)));
    for (const { ruinedAt, lineStyle } of curves) {
      if (!Number.isInteger(ruinedAt)) continue;
      parts.push(svg("path", { class: "amp-ruined", d: `M${this.x(ruinedAt)},${top}V${bottom}`, style: lineStyle }));
    }
    this.drawing.replaceChildren(...parts);

    const windows = [...new Set(averaged.map((curve) => curve.window))];
    const mean = windows.length === 1 ? `bold: mean of ${formatCount(windows[0])} steps` : "bold: mean";
    this.note.textContent = windows.length ? mean : "";
  }

  line(curve, columns, className) {
    const values = columns[this.panel.field];
    // A scale holds until the next step changes it.
    const stairs = this.panel.axis === "log2";
    let d = "";
    columns.step.forEach((step, row) => {
      if (!Number.isFinite(values[row])) return;
      const [x, y] = [this.x(step).toFixed(1), this.y(values[row]).toFixed(1)];
      d += !d ? `M${x},${y}h0.1` : stairs ? `H${x}V${y}` : `L${x},${y}`;
    });
    return svg("path", { class: className, d, style: curve.lineStyle });
  }

  marks(curve) {
    const { step, kind, [this.panel.field]: values } = curve.rows;
    const paths = {};
    step.forEach((_, row) => {
      const skip = this.panel.axis === "log2" && this.skipKinds[kind[row] - 1];
      const name = skip || (!Number.isFinite(values[row]) && "nonfinite");
      if (!name) return;
      const at = `M${this.x(step[row]).toFixed(1)},${this.y(values[row]).toFixed(1)}`;
      paths[name] = (paths[name] ?? "") + at + MARKS[name];
    });
    return Object.entries(paths).map(([name, d]) =>
      svg("path", { class: "amp-mark", "data-kind": name, d, style: curve.markStyle }),
    );
  }

  /** Show a line at `step`, and a dot for each [curve, row]. With no step, show neither. */
  point(step, hits = []) {
    if (step === null) return this.cursor.replaceChildren();
    const line = svg("path", { d: `M${this.x(step)},${MARGIN.top}V${this.height - MARGIN.bottom}` });
    const dots = hits.map(([{ rows, color }, row]) => {
      const [cx, cy] = [this.x(rows.step[row]), this.y(rows[this.panel.field][row])];
      return svg("circle", { cx, cy, r: 4, style: `fill: var(--amp-${color})` });
    });
    this.cursor.replaceChildren(line, ...dots);
  }
}
