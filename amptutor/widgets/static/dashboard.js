// The dashboard's view. Python sends whole frames and the buttons send commands, so a view holds
// nothing that must outlive it, and any number of views can show one dashboard.

const BUTTONS = [
  ["pause", "Pause", "Wait before the next step"],
  ["resume", "Resume", "Go on training"],
  ["step", "Step", "Take one step, then pause"],
  ["inject", "Inject overflow", "Put an inf into the next step's gradients, in each run that has a GradScaler to skip it"],
  ["reset", "Reset", "Go back to the weights and the state at the start, and pause"],
  ["stop", "Stop", "End training, and let the next cell run"],
];
const STATE_NAMES = {
  running: "Running",
  paused: "Paused",
  stopped: "Stopped",
  finished: "Finished",
  interrupted: "Interrupted",
};

function unpack(columns) {
  const numbers = (view) =>
    new Float64Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
  return Object.fromEntries(Object.entries(columns).map(([field, view]) => [field, numbers(view)]));
}

/** Gives each line its own part of the columns that all share. */
function splitLines({ lines, rows }) {
  const columns = Object.entries(unpack(rows));
  let end = 0;
  return lines.map((line) => {
    end += line.length;
    return { ...line, rows: Object.fromEntries(columns.map(([field, all]) => [field, all.subarray(end - line.length, end)])) };
  });
}

function decode(curve, index, all) {
  const color = `var(--amp-${curve.color})`;
  return {
    ...curve,
    rows: unpack(curve.rows),
    means: unpack(curve.means),
    lineStyle: `stroke: ${color}; stroke-dasharray: ${DASHES[index % DASHES.length]}`,
    markStyle: `fill: ${all.length === 1 ? "var(--amp-alert)" : color}`,
  };
}

/** The row whose step is nearest, in a sorted column that is not empty. */
function nearestRow(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

function lineIcon(curve) {
  const line = svg("path", { class: "amp-line", d: "M0,7H26", style: curve.lineStyle });
  return svg("svg", { class: "amp-icon", width: 26, height: 14 }, line);
}

function markIcon(kind, style) {
  const mark = svg("path", { class: "amp-mark", d: `M7,7${MARKS[kind]}`, style });
  return svg("svg", { class: "amp-icon", width: 14, height: 14 }, mark);
}

class Dashboard {
  constructor(model) {
    this.model = model;
    const legend = model.get("_legend");
    ({ panels: this.panels, skips: this.skipMeanings, nonfinite: this.nonfiniteMeaning } = legend);
    this.skipKinds = Object.keys(this.skipMeanings);
    this.charts = this.panels.map((panel) => new Chart(panel, this.skipKinds));
    this.headroom = new HeadroomPanel(legend.headroom);
    this.delayed = new DelayedScalePanels(legend.delayedScales);
    this.pointed = null; // The chart and the step under the pointer or the keyboard's cursor.

    this.status = html("span", { class: "amp-status" });
    this.buttons = Object.fromEntries(BUTTONS.map((button) => [button[0], this.button(...button)]));
    this.controls = html("span", { class: "amp-row amp-controls" }, ...Object.values(this.buttons));
    this.notice = html("p", { class: "amp-notice", role: "status" });
    this.tooltip = html("div", { class: "amp-tooltip", role: "status", hidden: "" });
    this.grid = html(
      "div",
      {
        class: "amp-charts",
        tabindex: 0,
        role: "group",
        "aria-label": "Training curves. Press the left and right arrow keys to read the steps.",
      },
      ...this.charts.map((chart) => chart.element),
      ...this.headroom.elements,
      ...this.delayed.elements,
      this.tooltip,
    );
    this.summary = html("div", { class: "amp-summary" });
    this.key = html("div", { class: "amp-key amp-muted" });
    this.element = html(
      "div",
      { class: "amp amp-card amp-dashboard" },
      html("div", { class: "amp-row amp-header" }, this.status, this.controls),
      this.notice,
      this.grid,
      this.summary,
      this.key,
    );

    for (const chart of [...this.charts, ...this.delayed.charts]) {
      chart.plot.addEventListener("pointermove", (event) => {
        const x = event.clientX - chart.plot.getBoundingClientRect().left;
        if (chart.stepAt) this.point({ chart, step: chart.stepAt(x) });
      });
      chart.plot.addEventListener("pointerleave", () => this.point(null));
    }
    this.grid.addEventListener("keydown", (event) => this.onKey(event));
    this.grid.addEventListener("blur", () => this.point(null));
  }

  button(command, label, title) {
    const button = html("button", { class: "amp-button", type: "button", title }, label);
    button.addEventListener("click", () => {
      if (button.getAttribute("aria-disabled") !== "true") this.model.send({ command });
    });
    return button;
  }

  draw() {
    const frame = this.model.get("_frame");
    this.curves = frame.curves.map(decode);
    this.started = this.curves.filter((curve) => curve.rows.step.length);
    const ends = this.started.map((curve) => curve.rows.step.at(-1) + 1);
    const steps = Math.max(0, ...ends);
    const first = Math.min(steps, ...this.started.map((curve) => curve.rows.step[0]));

    const width = this.charts[0].plot.getBoundingClientRect().width;
    if (width > MARGIN.left + MARGIN.right + 20) {
      const last = Math.max(steps, first + 10);
      for (const chart of this.charts) chart.draw(this.curves, first, last, width);
      this.headroom.draw(frame.headroom, first, last, width);
      this.delayed.draw(frame.delayedScales, first, last, width);
      this.point(this.pointed);
    }
    this.drawHeader(frame, steps);
    this.drawLegend();
    Object.assign(this.element.dataset, { state: frame.state, steps });
  }

  drawHeader({ state, device, deafBecause, overflowWanted, injectable }, steps) {
    const count = `${formatCount(steps)} ${steps === 1 ? "step" : "steps"}`;
    const progress = steps || state !== "following" ? count : "waiting for the first step";
    const details = [STATE_NAMES[state], progress].filter(Boolean).map((text) => ` · ${text}`);
    this.status.replaceChildren(html("b", {}, `Training on ${device}`), ...details);

    this.controls.hidden = state !== "running" && state !== "paused";
    const spared = this.curves.filter((_, index) => !injectable[index]).map((curve) => curve.name);
    const sparesAll = spared.length === this.curves.length;
    const pointless = { pause: state === "paused", resume: state === "running", inject: overflowWanted || sparesAll };
    for (const [command, button] of Object.entries(this.buttons)) {
      // A button that became truly disabled would drop the keyboard's focus.
      button.setAttribute("aria-disabled", Boolean(deafBecause || pointless[command]));
    }
    let notice = deafBecause ?? "";
    if (overflowWanted) {
      const but = spared.length ? ` Left alone, with no GradScaler to skip it: ${spared.join("; ")}.` : "";
      notice = `The next step will get an inf.${but}`;
    } else if (!notice && sparesAll && !this.controls.hidden) {
      notice = "Inject overflow is off: no run here has a GradScaler to skip the step.";
    }
    this.notice.classList.toggle("amp-urgent", Boolean(deafBecause || overflowWanted));
    if (this.notice.textContent !== notice) this.notice.textContent = notice;
    this.notice.hidden = !notice;
  }

  drawLegend() {
    const latest = this.curves.map((curve) => [curve, curve.rows.step.length - 1]);
    this.summary.replaceChildren(
      this.table("Now", latest, "Skipped so far", (curve) => {
        const counts = Object.entries(curve.skipCounts).map(([kind, count]) =>
          html("span", { class: "amp-count" }, markIcon(kind, curve.markStyle), `${formatCount(count)} ${kind}`),
        );
        if (curve.ruinedAt !== null) {
          counts.push(`the inf injected at step ${formatCount(curve.ruinedAt)} reached the weights`);
        }
        return counts.length ? counts : ["none"];
      }),
    );

    const style = this.curves.length === 1 ? this.curves[0].markStyle : "fill: var(--amp-muted)";
    const entry = (kind, name, meaning) =>
      html("div", {}, markIcon(kind, style), html("b", {}, name), `: ${meaning}`);
    const entries = Object.entries(this.skipMeanings)
      .filter(([kind]) => this.curves.some((curve) => kind in curve.skipCounts))
      .map(([kind, meaning]) => entry(kind, kind, meaning));
    if (this.grid.querySelector('[data-kind="nonfinite"]')) {
      entries.push(entry("nonfinite", "inf or NaN", this.nonfiniteMeaning));
    }
    this.key.replaceChildren(...entries);
  }

  /** A line for each [curve, row] with that step's values, and a last column made by `extra`. */
  table(corner, hits, extraTitle, extra) {
    const titles = [corner, "Step", "Updates", ...this.panels.map((panel) => panel.title), extraTitle];
    const lines = hits.map(([curve, row]) => {
      const cell = (field, format) => html("td", {}, row < 0 ? "–" : format(curve.rows[field][row]));
      return html(
        "tr",
        {},
        html("th", { scope: "row" }, lineIcon(curve), curve.name),
        cell("step", formatCount),
        cell("updates", formatCount),
        ...this.panels.map(({ field, axis }) => cell(field, axis === "log2" ? formatScale : formatNumber)),
        html("td", { "data-title": extraTitle }, ...extra(curve, row)),
      );
    });
    const head = html("tr", { class: "amp-muted" }, ...titles.map((title) => html("th", { scope: "col" }, title)));
    return html("table", { class: "amp-values" }, head, ...lines);
  }

  point(pointed) {
    this.pointed = this.started?.length ? pointed : null;
    this.tooltip.hidden = !this.pointed;
    if (!this.pointed) this.delayed.point(null);
    if (!this.pointed) return this.charts.forEach((chart) => chart.point(null));

    const hits = this.started.map((curve) => [curve, nearestRow(curve.rows.step, pointed.step)]);
    const distance = (step) => Math.abs(step - pointed.step);
    const step = hits
      .map(([curve, row]) => curve.rows.step[row])
      .reduce((best, next) => (distance(next) < distance(best) ? next : best));
    for (const chart of this.charts) chart.point(step, hits);
    this.delayed.point(step);
    this.tooltip.replaceChildren(
      this.table("", hits, "Update", (curve, row) => {
        const kind = this.skipKinds[curve.rows.kind[row] - 1];
        return kind ? [markIcon(kind, curve.markStyle), `skipped: ${kind}`] : ["applied"];
      }),
    );

    // Over the neighboring row of panels, so that it never hides the one that is being read.
    const grid = this.grid.getBoundingClientRect();
    const box = pointed.chart.element.getBoundingClientRect();
    const { offsetWidth, offsetHeight } = this.tooltip;
    const centered = box.left - grid.left + pointed.chart.x(step) - offsetWidth / 2;
    const top = box.top - grid.top > 1 ? box.top - grid.top - offsetHeight : box.bottom - grid.top - 18;
    this.tooltip.style.left = `${Math.max(0, Math.min(centered, grid.width - offsetWidth))}px`;
    this.tooltip.style.top = `${top}px`;
  }

  onKey(event) {
    if (!this.started?.length) return;
    const longest = this.started.reduce((a, b) => (b.rows.step.length > a.rows.step.length ? b : a));
    const steps = longest.rows.step;
    const row = this.pointed ? nearestRow(steps, this.pointed.step) : -1;
    const stride = event.shiftKey ? 20 : 1;
    const moves = { ArrowLeft: row - stride, ArrowRight: row + stride, Home: 0, End: Infinity };
    if (!(event.key in moves)) return;
    event.preventDefault();
    event.stopPropagation();
    const step = steps[Math.max(0, Math.min(moves[event.key], steps.length - 1))];
    this.point({ chart: this.charts[0], step });
  }
}

function formatScale(scale) {
  const exponent = Math.log2(scale);
  return Number.isInteger(exponent) && exponent !== 0 ? power(2, exponent) : formatNumber(scale);
}

function render({ model, el }) {
  const dashboard = new Dashboard(model);
  el.append(dashboard.element);

  // However many frames arrive between two screen refreshes, only the last is drawn.
  let request = 0;
  const redraw = () => {
    cancelAnimationFrame(request);
    request = requestAnimationFrame(() => {
      dashboard.draw();
      comeIntoView();
    });
  };
  // Run All jumps to the last cell, where nobody would see the curves or reach the buttons.
  let hadButtons = false;
  const comeIntoView = () => {
    const hasButtons = el.isConnected && !dashboard.controls.hidden;
    if (hasButtons && !hadButtons) {
      dashboard.element.scrollIntoView({ block: "nearest" });
      dashboard.controls.scrollIntoView({ block: "nearest" }); // The window may be too low for all.
    }
    hadButtons = hasButtons;
  };
  const resizes = new ResizeObserver(redraw);
  resizes.observe(dashboard.charts[0].element);
  // A run that starts paused shows the dashboard again, unless a view answers that it has the buttons.
  let state = model.get("_frame").state;
  const onFrame = () => {
    const before = state;
    state = model.get("_frame").state;
    if (state === "paused" && before !== "paused" && el.isConnected) model.send({ command: "seen" });
    redraw();
  };
  model.on("change:_frame", onFrame);
  dashboard.draw();
  return () => {
    model.off("change:_frame", onFrame);
    resizes.disconnect();
    cancelAnimationFrame(request);
  };
}

export default { render };
