// A row for each format. The elements last, so the keyboard's focus survives each new frame.

function button(attributes, label, onClick) {
  const element = html("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", onClick);
  return element;
}

class FormatRow {
  constructor({ name, fields }, colors, send) {
    this.bits = [];
    const groups = Object.entries(fields).map(([field, digits]) => {
      const bits = [...digits].map((_, index) => {
        const position = this.bits.length + index;
        const label = `${name} ${field} bit ${digits.length - 1 - index}`;
        return button({ class: "amp-mono", "aria-label": label, tabindex: position ? -1 : 0 }, "", () => {
          this.focus(position);
          send({ flip: position });
        });
      });
      this.bits.push(...bits);
      const caption = field === "sign" ? "±" : `${field}: ${digits.length} ${digits.length === 1 ? "bit" : "bits"}`;
      const label = html("small", { class: "amp-muted" }, caption);
      return html("div", { class: `amp-${field}`, style: `--field: var(--amp-${colors[field]})` }, html("div", {}, ...bits), digits && label);
    });
    // One stop for the Tab key, not 32: the arrow keys move within it.
    const pattern = html("div", { class: "amp-bits", role: "toolbar", "aria-label": `${name} bits` }, ...groups);
    pattern.addEventListener("keydown", (event) => {
      const at = this.bits.indexOf(event.target);
      const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: this.bits.length - 1 };
      if (!this.bits[moves[event.key]]) return;
      event.preventDefault();
      this.focus(moves[event.key]);
    });
    this.steps = [[-1, "below", "‹"], [1, "above", "›"]].map(([step, side, label]) => {
      const title = `Next ${name} ${side}`;
      return button({ class: "amp-button", title, "aria-label": title }, label, () => send({ step }));
    });
    this.stored = html("b", { class: "amp-stored" });
    this.formula = html("span", { class: "amp-muted" });
    this.sentence = html("div", { class: "amp-sentence", role: "status" });
    this.line = svg("svg", { height: 78, "aria-hidden": true });
    const heading = html("div", { class: "amp-row" }, html("b", { class: "amp-name" }, name), this.stored, this.formula);
    this.element = html(
      "section",
      { "data-format": name },
      html("div", { class: "amp-pattern" }, heading, pattern, this.sentence),
      html("div", { class: "amp-neighbors" }, this.steps[0], this.line, this.steps[1]),
    );
  }

  focus(position) {
    this.bits.forEach((bit, index) => (bit.tabIndex = index === position ? 0 : -1));
    this.bits[position].focus();
  }

  draw({ fields, stored, formula, sentence, is_lost, ticks, stored_at, wanted_at, gaps, canStep }) {
    [...Object.values(fields).join("")].forEach((digit, index) => {
      this.bits[index].textContent = digit;
      this.bits[index].setAttribute("aria-pressed", digit === "1");
    });
    this.stored.textContent = stored;
    this.formula.textContent = formula;
    this.sentence.textContent = sentence;
    this.sentence.classList.toggle("amp-lost", is_lost);
    this.steps.forEach((step, side) => step.setAttribute("aria-disabled", !canStep[side]));

    const x = (place) => `${16 + 68 * place}%`;
    const text = (place, y, label, className = "") => svg("text", { x: x(place), y, class: className }, label);
    const parts = ticks.flatMap(([place, label]) => [
      svg("line", { x1: x(place), x2: x(place), y1: 35, y2: 45 }),
      place === stored_at ? text(place, 74, `stored: ${label}`, "amp-kept") : text(place, 60, label),
    ]);
    if (ticks.length) {
      parts.push(svg("line", { x1: x(-0.06), x2: x(1.06), y1: 40, y2: 40 }));
      parts.push(svg("circle", { cx: x(stored_at), cy: 40, r: 4.5, class: "amp-kept" }));
    }
    parts.push(...gaps.map(([place, label]) => text(place, 25, label)));
    if (wanted_at !== null) parts.push(text(wanted_at, 11, "your number", "amp-wanted"), text(wanted_at, 37, "▼", "amp-wanted"));
    this.line.replaceChildren(...parts);
  }
}

function render({ model, el }) {
  const input = html("input", { class: "amp-input amp-mono", type: "text", spellcheck: false });
  input.addEventListener("input", () => model.send({ text: input.value }));
  const example = ([text, title]) =>
    button({ class: "amp-button", title }, text, () => {
      input.value = text;
      model.send({ text });
    });
  const boxes = new Map(model.get("_frame").choices.map((name) => [name, checkbox(name, () => model.send({ toggle: name }))]));
  const choices = html("div", { class: "amp-row amp-formats", role: "group", "aria-label": "Formats" }, ...[...boxes.values()].map((box) => box.element));
  const hint = html("p", { class: "amp-hint", role: "status" });
  const field = html("label", { class: "amp-labeled" }, html("b", {}, "Number"), input);
  const [top, sections] = [html("div", { class: "amp-row" }, field), html("div")];
  el.append(card("amp-floats", choices, top, hint, sections));

  let [rows, shown] = [[], ""];
  return follow(model, ["_frame"], () => {
    const { text, error, formats, colors, examples } = model.get("_frame");
    const names = formats.map((format) => format.name);
    if (shown !== String(names)) {
      shown = String(names);
      rows = formats.map((format, index) => new FormatRow(format, colors, (wish) => model.send({ format: index, ...wish })));
      sections.replaceChildren(...rows.map((row) => row.element));
      top.replaceChildren(field, ...examples.map(example));
    }
    for (const [name, box] of boxes) {
      box.show(names.includes(name));
      box.element.firstChild.disabled = shown === name; // One format must stay.
    }
    // A frame may answer an earlier keystroke, and must not undo the later ones.
    if (!input.matches(":focus")) input.value = text;
    input.setAttribute("aria-invalid", Boolean(error));
    hint.textContent = error || "Type a number or a sum, click a bit to flip it, or step to a neighbor.";
    hint.className = `amp-hint ${error ? "amp-lost" : "amp-muted"}`;
    rows.forEach((row, index) => row.draw(formats[index]));
  });
}

export default { render };
