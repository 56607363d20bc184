// Three maps of one matrix, and a table of the recipes. Python decides each cell's level.

const floatAt = (bytes, index) => bytes.getFloat32(4 * index, true);
const brief = (value) => {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return isPlain ? String(Number(value.toPrecision(5))) : Number(value.toPrecision(4)).toExponential().replace("e+", "e");
};

/** One path for each level, so that the page's theme colors them. */
function levelPaths({ levels, color }, { shades, marks }, rows, columns) {
  const outlines = new Map();
  for (let row = 0; row < rows; row++) {
    for (let column = 0, end; column < columns; column = end) {
      const level = levels.getUint8(row * columns + column);
      for (end = column + 1; end < columns && levels.getUint8(row * columns + end) === level; ) end++;
      if (level) outlines.set(level, `${outlines.get(level) ?? ""}M${column} ${row}H${end}v1H${column}z`);
    }
  }
  return [...outlines].map(([level, d]) =>
    svg("path", { d, "data-level": level, fill: `var(--amp-${marks[level]?.[1] ?? color})`, "fill-opacity": Math.min(level / shades, 1) }),
  );
}

class HeatMap {
  constructor(onPoint, onPick) {
    this.title = html("b");
    this.legend = html("span", { class: "amp-legend amp-muted" });
    this.cells = svg("svg", { preserveAspectRatio: "none", "aria-hidden": true });
    this.notes = html("div");
    this.cursor = html("i", { class: "amp-cursor", hidden: "" });
    this.area = html("div", { class: "amp-area", tabindex: 0, role: "application" }, this.cells, this.notes, this.cursor);
    this.sides = [html("small", { class: "amp-down amp-muted" }), html("small", { class: "amp-across amp-muted" })];
    this.element = html("figure", {}, html("figcaption", {}, this.title, this.legend), this.sides[0], this.area, this.sides[1]);

    const cellOf = ({ clientX, clientY }) => {
      const box = this.area.getBoundingClientRect();
      return this.within([(clientY - box.top) / box.height, (clientX - box.left) / box.width].map((share, axis) => Math.floor(share * this.size[axis])));
    };
    this.area.addEventListener("pointermove", (event) => onPoint(cellOf(event)));
    this.area.addEventListener("pointerleave", () => onPoint(null));
    this.area.addEventListener("blur", () => onPoint(null));
    this.area.addEventListener("click", (event) => onPick(cellOf(event)));
    this.area.addEventListener("keydown", (event) => {
      const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
      const picks = (event.key === "Enter" && !event.shiftKey) || event.key === " ";
      if (move) onPoint(this.within(this.pointed?.map((index, axis) => index + move[axis]) ?? [0, 0]));
      if (picks) onPick(this.pointed ?? [0, 0]);
      if (move || picks) event.preventDefault();
    });
  }

  within(cell) {
    return cell.map((index, axis) => Math.max(0, Math.min(index, this.size[axis] - 1)));
  }

  place(row, column) {
    return `top: ${(100 * row) / this.size[0]}%; left: ${(100 * column) / this.size[1]}%;`;
  }

  draw(map, frame) {
    const [rows, columns] = (this.size = frame.window.map(([start, stop]) => stop - start));
    const [down, across] = frame.edges.map((edges) => edges.slice(1, -1));
    const borders = [down.map((y) => `M0 ${y}H${columns}`), across.map((x) => `M${x} 0V${rows}`)].map((lines) =>
      svg("path", { d: lines.join(""), class: `amp-borders ${lines.length > 32 ? "amp-dense" : ""}` }),
    );
    this.cells.setAttribute("viewBox", `0 0 ${columns} ${rows}`);
    this.cells.replaceChildren(...levelPaths(map, frame, rows, columns), ...borders);
    this.title.textContent = map.title;
    this.area.setAttribute("aria-label", `${map.title}. The arrow keys read a value, and Enter puts the outlier there.`);

    const ramp = html("i", { class: "amp-ramp", style: `--shade: var(--amp-${map.color})` });
    const marks = map.marks.map((level) => frame.marks[level]).map(([name, color]) => html("span", {}, html("i", { style: `background: var(--amp-${color})` }), name));
    this.legend.replaceChildren(...(map.ends[0] ? [html("span", {}, map.ends[0], ramp, map.ends[1])] : []), ...marks);
    frame.window.forEach(([start, stop], axis) => (this.sides[axis].textContent = `${frame.sides[axis]} ${start} to ${stop - 1}`));

    const notes = map.labels.map(([row, column, text]) => html("span", { style: this.place(row, column) }, text));
    const at = frame.choices.outlier_at.map((index, axis) => index - frame.window[axis][0]);
    if (frame.choices.outlier !== null && String(at) === String(this.within(at))) {
      notes.push(html("i", { class: "amp-outlier", style: this.place(at[0] + 0.5, at[1] + 0.5) }));
    }
    this.notes.replaceChildren(...notes);
  }

  /** Outlines a cell's block. */
  point(cell, spans) {
    this.pointed = cell;
    this.cursor.hidden = !cell;
    if (!cell) return;
    const [height, width] = spans.map(([start, stop], axis) => (100 * (stop - start)) / this.size[axis]);
    this.cursor.style.cssText = `${this.place(spans[0][0], spans[1][0])} height: ${height}%; width: ${width}%`;
  }
}

/** The rows last, so the keyboard's focus survives each new frame. */
class RecipeTable {
  constructor(onPick) {
    Object.assign(this, { onPick, rows: [], group: `amp-${Math.random()}` });
    this.head = html("tr");
    this.body = html("tbody");
    this.element = html("table", { "aria-label": "Recipes" }, html("thead", {}, this.head), this.body);
  }

  draw([header, ...rows], chosen) {
    this.head.replaceChildren(...header.map((name) => html("th", {}, name)));
    rows.forEach(([name, ...cells], index) => {
      const { input, element } = (this.rows[index] ??= this.add(name));
      while (element.cells.length > 1) element.deleteCell(-1);
      element.append(...cells.map((text) => html("td", {}, text)));
      input.checked = name === chosen;
    });
  }

  add(name) {
    const input = html("input", { type: "radio", name: this.group, value: name });
    const label = html("td", {}, html("label", { class: "amp-option" }, input, name));
    const element = html("tr", {}, label);
    input.addEventListener("change", () => this.onPick(name));
    element.addEventListener("click", ({ target }) => target.closest("label") || input.click());
    this.body.append(element);
    return { input, element };
  }
}

/** One value's way through its block's scale. */
function reading({ window, edges, arrays }, [row, column], [down, across]) {
  const index = row * (window[1][1] - window[1][0]) + column;
  const block = down * (edges[1].length - 1) + across;
  const [value, quantized] = [arrays.values, arrays.quantized].map((array) => floatAt(array, index));
  const [scale, amax] = [arrays.scales, arrays.amaxes].map((array) => floatAt(array, block));
  const place = `[${window[0][0] + row}, ${window[1][0] + column}]`;
  const steps = `× ${brief(scale)} = ${brief(value * scale)}, stored as ${brief(quantized * scale)}, read back as ${brief(quantized)}`;
  return `${place} ${brief(value)} ${steps}. Its block's amax is ${brief(amax)}.`;
}

function render({ model, el }) {
  let frame, choices, pointed;
  // A frame may answer an earlier request, so each request builds on the one before.
  const ask = (changes) => model.send((choices = { ...choices, ...changes }));

  const menus = Object.fromEntries(["Layer", "Operand"].map((name) => [name.toLowerCase(), menu(name, [], (value) => ask({ [name.toLowerCase()]: value }))]));
  const outlier = slider("Outlier", { min: 0, max: 1, format: (stop) => frame.stops[stop][1] }, (stop) => ask({ outlier: frame.stops[stop][0] }));
  const corners = ["From row", "From column"].map((name, axis) => {
    const input = html("input", { class: "amp-input", type: "number", min: 0 });
    input.addEventListener("blur", () => (input.value = frame.window[axis][0]));
    input.addEventListener("input", () => ask({ corner: choices.corner.with(axis, Math.max(0, Math.floor(input.valueAsNumber) || 0)) }));
    return { input, element: html("label", { class: "amp-labeled" }, name, input) };
  });
  const explanation = html("p", { class: "amp-muted" });
  const verdict = html("p", { class: "amp-verdict", role: "status" });
  const readout = html("p", { class: "amp-readout", "aria-live": "polite" });
  const table = new RecipeTable((recipe) => ask({ recipe }));

  const point = (cell) => {
    pointed = cell;
    const block = cell?.map((index, axis) => frame.edges[axis].findLastIndex((edge) => edge <= index));
    for (const map of maps) map.point(cell, block?.map((index, axis) => frame.edges[axis].slice(index, index + 2)));
    readout.textContent = cell ? reading(frame, cell, block) : "Point at a value to follow it through its scale. Click to put the outlier there.";
    readout.classList.toggle("amp-muted", !cell);
  };
  const pick = (cell) => {
    const size = choices.outlier ?? frame.stops[Math.min(5, frame.stops.length - 1)][0];
    ask({ outlier: size, outlier_at: cell.map((index, axis) => index + frame.window[axis][0]) });
  };
  const maps = model.get("_frame").maps.map(() => new HeatMap(point, pick));
  const controls = [menus.layer, menus.operand, outlier, ...corners].map((control) => control.element);
  const panels = html("div", { class: "amp-panels" }, ...maps.map((map) => map.element), html("div", { class: "amp-recipes" }, table.element));
  el.append(card("amp-blocks", html("div", { class: "amp-row" }, ...controls), panels, readout, verdict, explanation));

  return follow(model, ["_frame"], () => {
    ({ choices } = frame = model.get("_frame"));
    const options = { layer: frame.layers.map((name) => [name, name]), operand: frame.operands };
    for (const [name, { element, show }] of Object.entries(menus)) {
      const select = element.querySelector("select");
      select.replaceChildren(...options[name].map(([value, label]) => html("option", { value }, label)));
      element.hidden = !options[name].length;
      show(choices[name]);
    }
    outlier.element.querySelector("input").max = frame.stops.length - 1;
    outlier.show(frame.stops.findIndex(([value]) => value === choices.outlier));
    corners.forEach(({ input, element }, axis) => {
      const [start, stop] = frame.window[axis];
      element.hidden = stop - start >= frame.shape[axis];
      input.max = frame.shape[axis] - (stop - start);
      // A frame may answer an earlier keystroke, and must not undo the later ones.
      if (!input.matches(":focus")) input.value = start;
    });
    maps.forEach((map, index) => map.draw(frame.maps[index], frame));
    table.draw(frame.table, choices.recipe);
    explanation.textContent = frame.explanation;
    verdict.textContent = frame.verdict;
    point(pointed && maps[0].within(pointed));
  });
}

export default { render };
