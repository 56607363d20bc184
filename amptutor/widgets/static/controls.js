// Labeled controls. They are the browser's own, so each works by mouse, touch and keyboard.
// Each has an `element`, and a `show(value)` that brings it up to date without firing `onInput`.

/** The outermost element of a widget. */
function card(className, ...children) {
  return html("div", { class: `amp amp-card ${className}` }, ...children);
}

function slider(label, { min, max, step = 1, format = String }, onInput) {
  const name = html("span", {}, label);
  const input = html("input", { type: "range", min, max, step, "aria-label": label });
  const output = html("b");
  const show = (value) => {
    input.value = value;
    output.textContent = format(value);
    input.setAttribute("aria-valuetext", format(value));
  };
  const rename = (text) => {
    name.textContent = text;
    input.setAttribute("aria-label", text);
  };
  input.addEventListener("input", () => onInput(input.valueAsNumber));
  return { element: html("label", { class: "amp-slider" }, name, input, output), show, rename };
}

function checkbox(label, onInput) {
  const input = html("input", { type: "checkbox" });
  input.addEventListener("change", () => onInput(input.checked));
  return { element: html("label", { class: "amp-option" }, input, label), show: (on) => (input.checked = on) };
}

function radios(label, choices, onInput) {
  const name = `amp-${Math.random()}`; // Two widgets on a page must not share a group.
  const inputs = choices.map((value) => html("input", { type: "radio", name, value }));
  for (const input of inputs) input.addEventListener("change", () => onInput(input.value));
  const options = inputs.map((input) => html("label", { class: "amp-option" }, input, input.value));
  return {
    element: html("div", { class: "amp-labeled", role: "radiogroup", "aria-label": label }, html("span", {}, label), ...options),
    show: (value) => inputs.forEach((input) => (input.checked = input.value === value)),
  };
}

function menu(label, choices, onInput) {
  const select = html("select", { class: "amp-input", "aria-label": label }, ...choices.map((choice) => html("option", {}, choice)));
  select.addEventListener("change", () => onInput(select.value));
  return {
    element: html("label", { class: "amp-labeled" }, html("span", {}, label), select),
    show: (value) => (select.value = value),
  };
}

/** Sets a synchronized trait. */
function store(model, name, value) {
  model.set(name, value);
  model.save_changes();
}

/** Calls `draw` now and whenever one of these traits changes. Returns the function that stops it. */
function follow(model, names, draw) {
  for (const name of names) model.on(`change:${name}`, draw);
  draw();
  return () => names.forEach((name) => model.off(`change:${name}`, draw));
}
