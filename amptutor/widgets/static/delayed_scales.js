// The dashboard's panels for delayed scaling: each tensor's amax, and the scale that it was given.

class DelayedScalePanels {
  constructor({ titles, meaning, markedAbove, markMeaning }) {
    this.markedAbove = markedAbove;
    this.charts = Object.entries(titles).map(([field, title]) => new Chart({ field, title, axis: "log" }, []));
    this.names = html("div", { class: "amp-tensors" });
    const caption = html("p", { class: "amp-muted" }, `${meaning} ▲: ${markMeaning}.`);
    this.key = html("div", { class: "amp-modules amp-delayed" }, caption, this.names);
    this.elements = [...this.charts.map((chart) => chart.element), this.key];
    this.lines = [];
  }

  /** `shown` is null for runs with no delayed scaling. */
  draw(shown, firstStep, lastStep, width) {
    for (const element of this.elements) element.hidden = !shown;
    this.lines = shown ? splitLines(shown).map((line) => ({ ...line, lineStyle: `stroke: var(--amp-${line.color}); stroke-width: 1.4` })) : [];
    if (!shown) return;
    for (const chart of this.charts) chart.draw(this.lines, firstStep, lastStep, width);
    const [amaxes] = this.charts;
    amaxes.note.textContent = shown.note;
    for (const { rows, color } of this.lines) {
      const marked = [...rows.step.keys()].filter((row) => rows.fills[row] > this.markedAbove);
      const d = marked.map((row) => `M${amaxes.x(rows.step[row])},${amaxes.y(rows.amaxes[row])}${MARKS.diverging}`).join("");
      if (d) amaxes.drawing.append(svg("path", { class: "amp-mark", "data-kind": "clipped", d, style: `fill: var(--amp-${color})` }));
    }
  }

  /** The key gives each tensor's values at `step`, or with none its summary. */
  point(step) {
    const hits = this.lines.map((line) => [line, nearestRow(line.rows.step, step ?? 0)]);
    for (const chart of this.charts) chart.point(hits.length ? step : null, hits);
    const entry = ([line, row]) => {
      const { amaxes, scales, step: steps } = line.rows;
      const reading = `step ${formatCount(steps[row])}: amax ${formatNumber(amaxes[row])}, scale ${formatNumber(scales[row])}`;
      return html("div", {}, lineIcon(line), html("b", {}, line.label), html("span", {}, step === null ? line.summary : reading));
    };
    this.names.replaceChildren(...hits.map(entry));
  }
}
