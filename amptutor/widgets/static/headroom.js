// The dashboard's row for headroom: each module's headroom against the step, and the names of the tightest.

class HeadroomPanel {
  constructor(meaning) {
    this.chart = new Chart({ field: "headroom", title: "Headroom", axis: "log" }, []);
    this.names = html("div");
    this.key = html("div", { class: "amp-modules" }, html("p", { class: "amp-muted" }, meaning), this.names);
    this.elements = [this.chart.element, this.key];
  }

  /** `room` is null while no module has run in half precision. */
  draw(room, firstStep, lastStep, width) {
    for (const element of this.elements) element.hidden = !room;
    if (!room) return;
    const lines = splitLines(room).map((line) => {
      const faint = line.label ? "stroke-linecap: round" : "stroke-width: 1; opacity: 0.35";
      const lineStyle = `stroke: var(--amp-${line.color}); ${faint}`;
      return { ...line, lineStyle };
    });

    const { chart } = this;
    chart.draw(lines.toReversed(), firstStep, lastStep, width, logAxis(10, ...room.limits.map(Math.log10)));
    const [x, y, bottom] = [MARGIN.left, chart.y(1), chart.height - MARGIN.bottom];
    chart.drawing.prepend(svg("rect", { class: "amp-overflow", x, y, width: width - MARGIN.right - x, height: bottom - y }));
    chart.drawing.append(svg("text", { class: "amp-overflow-label", x: x + 6, y: bottom - 3 }, "overflow"));
    chart.note.textContent = room.note;

    const entry = (line) =>
      html("div", {}, lineIcon(line), html("b", {}, line.label), " ", html("span", {}, line.summary));
    this.names.replaceChildren(...lines.filter((line) => line.label).map(entry));
  }
}
