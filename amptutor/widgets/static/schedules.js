// Controls on the left, curves on the right. Python computes each frame with the real schedulers.

class ScheduleView {
  constructor(model) {
    this.model = model;
    const { longest, schedulers } = model.get("_frame");
    const set = (name) => (value) => store(model, "_settings", { ...model.get("_settings"), [name]: value });
    const steps = (name, label, min) => slider(label, { min, max: longest }, set(name));
    const fraction = (name, min) => slider(name, { min, max: 1, step: 0.01, format: formatNumber }, set(name));
    this.controls = {
      warmup_iters: steps("warmup_iters", "warmup_iters", 0),
      warmup_factor: fraction("warmup_factor", 0),
      warmup_method: radios("warmup_method", ["linear", "constant"], set("warmup_method")),
      warmup_prefix: checkbox("warmup_prefix", set("warmup_prefix")),
      inner: menu("scheduler", schedulers, set("inner")),
      inner_steps: steps("inner_steps", "length", 1),
      gamma: fraction("gamma", 0.01),
      skips: steps("skips", "opening skips", 0),
    };
    const group = (title, ...names) =>
      html("fieldset", {}, html("legend", {}, title), ...names.map((name) => this.controls[name].element));

    this.chart = new Chart({ field: "rate", title: "Learning rate", axis: "linear" }, [], 250);
    this.step = null; // Under the pointer or the keyboard's cursor.
    const help = "Learning rates. Press the left and right arrow keys to read the steps.";
    this.plot = html("div", { tabindex: 0, role: "group", "aria-label": help }, this.chart.element);
    this.legend = html("div", { class: "amp-legend" });
    this.notes = html("div", { class: "amp-notes", role: "status" });
    this.code = html("pre", { class: "amp-mono" });
    const settings = html(
      "div",
      { class: "amp-settings" },
      group("WarmUpLR", "warmup_iters", "warmup_factor", "warmup_method", "warmup_prefix"),
      group("Inner schedule", "inner", "inner_steps", "gamma"),
      group("Loss scaler", "skips"),
    );
    const curves = html("div", { class: "amp-curves" }, this.plot, this.legend, this.notes);
    this.element = card("amp-schedules", html("div", { class: "amp-columns" }, settings, curves), this.code);

    this.chart.plot.addEventListener("pointermove", (event) => {
      this.point(this.chart.stepAt(event.clientX - this.chart.plot.getBoundingClientRect().left));
    });
    this.chart.plot.addEventListener("pointerleave", () => this.point(null));
    this.plot.addEventListener("blur", () => this.point(null));
    this.plot.addEventListener("keydown", (event) => {
      const [at, stride] = [this.step ?? -1, event.shiftKey ? 10 : 1];
      const moves = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: Infinity };
      if (!(event.key in moves)) return;
      event.preventDefault();
      this.point(moves[event.key]);
    });
  }

  // The controls follow the settings, not the frames, which may lag behind a slider being dragged.
  showSettings() {
    const settings = this.model.get("_settings");
    for (const [name, control] of Object.entries(this.controls)) control.show(settings[name]);
  }

  draw() {
    const { settings, lines, notes, code, lengthName, hasGamma } = this.model.get("_frame");
    this.controls.inner_steps.element.hidden = !lengthName;
    this.controls.inner_steps.rename(lengthName ?? "length");
    this.controls.gamma.element.hidden = !hasGamma;
    this.notes.replaceChildren(...notes.map((note) => html("p", {}, note)));
    this.code.textContent = code;

    this.lastStep = settings.steps;
    this.curves = lines.map(({ name, rates, color, width, dashes, opacity }) => ({
      name,
      color,
      rows: { step: rates.map((_, step) => step), rate: rates },
      lineStyle: `stroke: var(--amp-${color}); stroke-width: ${width}; stroke-dasharray: ${dashes.join(" ") || "none"}; opacity: ${opacity}`,
    }));
    const { width, height } = this.chart.plot.getBoundingClientRect();
    if (width <= MARGIN.left + MARGIN.right) return;
    this.chart.draw(this.curves, 0, settings.steps, width);
    const [from, to] = [0, Math.min(settings.warmup_iters, settings.steps)].map(this.chart.x);
    const shade = { x: from, y: MARGIN.top, width: to - from, height: height - MARGIN.top - MARGIN.bottom };
    this.chart.drawing.prepend(svg("rect", { class: "amp-warming", ...shade }));
    this.point(this.step);
  }

  point(step) {
    const at = (this.step = step === null ? null : Math.max(0, Math.min(Math.round(step), this.lastStep)));
    this.chart.point(at, this.curves.map((curve) => [curve, at]));
    this.chart.note.textContent = at === null ? "Point at a step to read its learning rates" : `Step ${at}`;
    this.legend.replaceChildren(
      ...this.curves.map(({ name, rows, lineStyle }) => {
        const icon = svg("svg", { width: 28, height: 10 }, svg("path", { d: "M0,5H26", style: lineStyle }));
        return html("span", {}, icon, ` ${name} `, html("b", {}, at === null ? "" : formatNumber(rows.rate[at])));
      }),
    );
  }
}

function render({ model, el }) {
  const view = new ScheduleView(model);
  el.append(view.element);
  const resizes = new ResizeObserver(() => view.draw());
  resizes.observe(view.plot);
  const stops = [
    follow(model, ["_settings"], () => view.showSettings()),
    follow(model, ["_frame"], () => view.draw()),
    () => resizes.disconnect(),
  ];
  return () => stops.forEach((stop) => stop());
}

export default { render };
