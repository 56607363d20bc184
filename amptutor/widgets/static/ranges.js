// A table of histograms. The loss scale moves the gradients' bars along an axis of octaves.

const LOWEST_BAR = 0.08; // A single outlier decides whether a step overflows, so it must be seen.
const FEW_ROWS = 24; // More get a search box, and are drawn only as they come near the window.

const powerOfTwo = (exponent) => (exponent ? power(2, exponent) : "1");

class Histogram {
  constructor(cell) {
    this.cell = cell;
    this.plot = svg("svg", { preserveAspectRatio: "none", "aria-hidden": true });
    this.shares = ["amp-flushed", "amp-overflowed"].map((name) => html("span", { class: name }));
    this.element = html("div", { class: "amp-histogram", role: "img" }, this.plot, ...this.shares);
  }

  /** The shares that are flushed and that overflow. `position` counts the slider's stops. */
  lost(format, position) {
    return this.cell.lost[format][this.cell.isScaled ? position : 0];
  }

  draw(format, zones, exponent, position) {
    const { bars, isHalf, isScaled } = this.cell;
    const [left, right, shift] = [zones[0].start, zones.at(-1).stop, isScaled ? exponent : 0];
    const counts = new Map();
    for (const [octave, count] of bars) {
      const at = Math.max(left, Math.min(octave + shift, right - 1));
      counts.set(at, (counts.get(at) ?? 0) + count);
    }
    const peak = Math.max(...counts.values());
    const parts = zones.flatMap(({ start, stop, color, is_lost }) => {
      const style = `fill: var(--amp-${isHalf ? color : "border"})`;
      const d = [...counts]
        .filter(([at]) => start <= at && at < stop)
        .map(([at, count]) => `M${at},1v${-Math.max(count / peak, LOWEST_BAR).toFixed(3)}h1V1z`);
      const shade = { x: start, width: stop - start, height: 1, style, "fill-opacity": 0.13 };
      return [...(is_lost && isHalf ? [svg("rect", shade)] : []), svg("path", { d: d.join(""), style })];
    });
    this.plot.setAttribute("viewBox", `${left} 0 ${right - left} 1`);
    this.plot.replaceChildren(...parts);

    const [flushed, overflowed] = this.lost(format, position);
    [this.shares[0].textContent, this.shares[1].textContent] = [flushed, overflowed];
    const size = formatCount(bars.reduce((sum, [, count]) => sum + count, 0));
    const extent = bars.length
      ? `${size} nonzero, from ${powerOfTwo(bars[0][0] + shift)} to under ${powerOfTwo(bars.at(-1)[0] + shift + 1)}`
      : "No finite value but zero";
    const fate = isHalf ? `${flushed || "none"} flushed, ${overflowed || "none"} ${zones.at(-1).label}` : "stays in float32";
    this.element.title = `${extent}: ${fate}`;
  }
}

function render({ model, el }) {
  const { columns, rows, exponents, ownScale, owner, finding, culprit, firstOverflow, caption, formats } = model.get("_table");
  const kinds = Object.keys(columns);
  const [min, max] = exponents;
  const scale = slider("Loss scale", { min, max, format: powerOfTwo }, (k) => store(model, "_exponent", k));
  const ownExponent = Math.round(Math.log2(ownScale));
  const ownLabel = 2 ** ownExponent === ownScale ? powerOfTwo(ownExponent) : `≈ ${powerOfTwo(ownExponent)}`;
  const own = html("button", { class: "amp-button", type: "button" }, `${owner}'s scale: ${ownLabel}`);
  own.addEventListener("click", () => store(model, "_exponent", ownExponent));
  own.hidden = scale.element.hidden = kinds.length < 2;
  const format = radios("Format", Object.keys(formats), (name) => store(model, "_format", name));
  const only = checkbox("Only layers that lose values", (on) => store(model, "_only_losses", on));

  const axes = kinds.map(() => html("div", { class: "amp-ticks amp-muted" }));
  const titles = kinds.map((kind, i) => html("th", { scope: "col" }, columns[kind], axes[i]));
  const lines = rows.map(({ name, cells }, index) => {
    const histograms = kinds.map((kind) => cells[kind] && new Histogram(cells[kind]));
    const data = kinds.map((kind, i) => html("td", { "data-kind": kind }, histograms[i]?.element ?? ""));
    const heading = html("th", { scope: "row" }, ...breakable(name));
    const element = html("tr", { "data-layer": name }, heading, ...data);
    if (index && name === culprit) heading.append(html("b", { class: "amp-culprit" }, "CULPRIT"));
    return { name, element, histograms: histograms.filter(Boolean), isNear: index <= FEW_ROWS };
  });
  const [total, ...layers] = lines.map((line) => line.element);
  const corner = html("th", { scope: "col", class: "amp-muted" }, "magnitude");
  const table = html("table", {}, html("thead", {}, html("tr", {}, corner, ...titles), total), html("tbody", {}, ...layers));
  const nothing = html("p", { class: "amp-muted amp-nothing" });
  const scroller = html("div", { class: "amp-scroll", tabindex: 0, role: "group", "aria-label": "Histograms by layer" }, table, nothing);
  const search = html("input", { type: "search", class: "amp-input", placeholder: "Find a layer", "aria-label": "Search" });
  search.hidden = layers.length <= FEW_ROWS;
  const verdict = html("p", { class: "amp-verdict", role: "status" });
  const key = html("div", { class: "amp-row amp-key" });
  const element = card(
    "amp-ranges",
    html("div", { class: "amp-row amp-bar" }, scale.element, own, format.element, search),
    finding && html("p", { class: "amp-finding" }, ...breakable(finding)),
    verdict,
    scroller,
    html("div", { class: "amp-row amp-bar" }, key, only.element),
    html("div", { class: "amp-muted amp-caption" }, caption),
  );
  el.append(element);

  let settings = [];
  const draw = (line) => line.histograms.forEach((histogram) => histogram.draw(...settings));
  const lineOf = new Map(lines.map((line) => [line.element, line]));
  const nearness = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        const line = lineOf.get(target);
        if ((line.isNear = isIntersecting)) draw(line);
      }
    },
    { root: scroller, rootMargin: "600px" },
  );
  layers.slice(FEW_ROWS).forEach((layer) => nearness.observe(layer));
  // A notebook builds a view before it has a size, and it cannot be scrolled until then.
  const sizing = new ResizeObserver(() => {
    if (!scroller.clientHeight) return;
    sizing.disconnect();
    const focus = [culprit, firstOverflow].map((name) => layers.find((layer) => layer.dataset.layer === name)).find(Boolean);
    if (!focus) return;
    const bottom = focus.getBoundingClientRect().bottom - scroller.getBoundingClientRect().top;
    if (bottom > scroller.clientHeight) scroller.scrollTop = bottom - 0.65 * scroller.clientHeight;
  });
  sizing.observe(scroller);

  function update() {
    const [exponent, name, onlyLosses] = ["_exponent", "_format", "_only_losses"].map((trait) => model.get(trait));
    const { zones, ticks, verdicts } = formats[name];
    scale.show(exponent);
    format.show(name);
    only.show(onlyLosses);
    verdict.replaceChildren(...breakable(verdicts[exponent - min]));
    settings = [name, zones, exponent, exponent - min];
    const words = search.value.toLowerCase().split(/\s+/);
    const isFound = (line) => words.every((word) => line.name.toLowerCase().includes(word));
    const loses = (line) => line.histograms.some((histogram) => histogram.lost(name, exponent - min).some(Boolean));
    for (const line of lines) {
      line.element.hidden = line.element !== total && !(isFound(line) && (!onlyLosses || loses(line)));
      if (line.isNear) draw(line);
    }
    nothing.hidden = layers.some((layer) => !layer.hidden);
    nothing.textContent = lines.slice(1).some(isFound) ? "No layer loses a value here." : "No layer has that name.";
    const percent = (at) => (100 * (at - zones[0].start)) / (zones.at(-1).stop - zones[0].start);
    for (const axis of axes) {
      axis.replaceChildren(...ticks.map(([at, label]) => html("span", { style: `left: ${percent(at)}%` }, label)));
    }
    const entries = [...zones, { label: "stays in float32", color: "border" }];
    key.replaceChildren(
      ...entries.map(({ label, color }) => html("span", {}, html("i", { style: `background: var(--amp-${color})` }), label)),
    );
  }
  search.addEventListener("input", update);
  const stop = follow(model, ["_exponent", "_format", "_only_losses"], update);
  return () => {
    stop();
    nearness.disconnect();
    sizing.disconnect();
  };
}

export default { render };
