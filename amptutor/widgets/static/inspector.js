// The panel beside the graph: the counts, the selected card, and the changes to try on it.

function button(words, onClick, attributes = {}) {
  const element = html("button", { type: "button", class: "amp-button", ...attributes }, words);
  element.addEventListener("click", onClick);
  return element;
}

/** `options` are pairs of a value and its words. */
function menu(name, options, chosen, onChange) {
  const entries = options.map(([value, words]) => html("option", { value }, words));
  const element = html("select", { class: "amp-field", "aria-label": name }, ...entries);
  element.value = chosen;
  element.addEventListener("change", () => onChange(element.value));
  return element;
}

function counter(name, [count, change], words) {
  const sign = change > 0 ? "+" : "−";
  const delta = change ? html("span", { class: "amp-delta" }, `${sign}${Math.abs(change)}`) : "";
  const number = html("strong", { "data-count": name }, count.toLocaleString("en"));
  return html("div", {}, html("div", {}, number, delta), html("span", { class: "amp-muted" }, words));
}

function overview(panels, act) {
  const presets = panels.presets.map((name) => [name, name]);
  const own = ["", `the graph's own (${panels.ownPolicy})`];
  const backward = panels.backwardCasts ? `, ${panels.backwardCasts}\u00a0backward` : "";
  const recipes = [["", `its own (${panels.ownRecipe})`], ...panels.recipes.map((name) => [name, name])];
  const [forward, inBackward] = panels.quantizations;
  const quantizations = `${forward} forward ${forward === 1 ? "quantization" : "quantizations"}${inBackward ? `, ${inBackward} backward` : ""}`;
  return [
    html(
      "div",
      { class: "amp-counters", role: "status" },
      counter("half", panels.half, `of ${panels.ops.toLocaleString("en")} ops in ${panels.halfName}`),
      counter("casts", panels.casts, `forward ${panels.casts[0] === 1 ? "cast" : "casts"}${backward}`),
    ),
    presets.length > 0 && html(
      "label",
      { class: "amp-setting" },
      "Preset",
      menu("Preset", [own, ...presets], panels.preset, (name) => act("set_preset", { name })),
    ),
    panels.recipes.length > 0 && html(
      "label",
      { class: "amp-setting amp-recipe" },
      "Recipe",
      menu("Recipe", recipes, panels.recipe, (name) => act("set_recipe", { name })),
    ),
    forward + inBackward > 0 && html("div", { class: "amp-muted", "data-count": "quantizations" }, quantizations),
  ].filter(Boolean);
}

function guide(panels) {
  const classes = Object.entries(panels.classes).flatMap(([name, meaning]) => [
    html("dt", {}, html("span", { class: `amp-class amp-${name}` }, name)),
    html("dd", {}, meaning),
  ]);
  const invitation = panels.presets.length ? ", and to change it" : "";
  const keys = [
    ["Pan", "drag, or Shift + arrows"],
    ["Zoom", "Ctrl + wheel, or + − 0"],
    ["Select", "click, or ↑ ↓"],
    ["Fold", "the boxed signs, or ← →"],
  ];
  return [
    html("p", { class: "amp-reason" }, `Click an op to see why it has its precision${invitation}.`),
    html("h4", {}, "Classes"),
    html("dl", {}, ...classes),
    html("h4", {}, "In the graph"),
    facts(keys),
  ];
}

function facts(pairs) {
  const cells = pairs.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return html("dl", {}, ...cells);
}

function explanation(details, act) {
  const parts = [html("h3", {}, ...breakable(details.title))];
  if (details.reason) parts.push(html("p", { class: "amp-reason" }, details.reason));
  parts.push(facts(details.facts));
  if (details.source) {
    const { place, file, code } = details.source;
    const line = code ? html("code", {}, code) : "";
    parts.push(html("div", { class: "amp-source", title: file }, html("span", {}, place), line));
  }
  const folding = html("div", { class: "amp-row" });
  if (details.canUnfold) folding.append(button("Unfold", () => act("unfold")));
  if (details.around) {
    const fold = button("Fold ", () => act("fold"), { "data-focus": "Unfold" });
    fold.append(html("span", {}, ...breakable(details.around)));
    folding.append(fold);
  }
  return { parts, folding };
}

function causes(details, act) {
  if (details.path.length < 2) return [];
  const stop = (name) => {
    const attributes = { class: "amp-stop", "aria-current": name === details.op };
    return html("li", {}, button(name, () => act("reveal", { name }), attributes));
  };
  const list = html("ol", { class: "amp-path" }, ...details.path.map(stop));
  return [html("h4", {}, "The path of its color"), list];
}

function quantizations(details) {
  const entries = details.quantizations.map(([operand, words]) => html("p", {}, html("b", {}, ...breakable(operand)), `: ${words}`));
  return entries.length ? [html("h4", {}, "Quantized"), ...entries] : [];
}

function experiments(details, panels, act) {
  const parts = [];
  if (details.addedMarker) {
    const [op, place] = details.addedMarker;
    parts.push(button("Remove this marker", () => act("mark", { op, place, color: null })));
  }
  if (details.opType) {
    const name = `Class of every ${details.opType}`;
    const options = Object.keys(panels.classes).map((opClass) => [opClass, opClass]);
    const change = (op_class) => act("set_class", { op: details.opType, op_class });
    const choice = menu(name, options, details.opClass, change);
    parts.push(html("label", { class: "amp-setting" }, name, choice));
  }
  if (details.keep) {
    const box = html("input", { type: "checkbox", "aria-label": "Keep in float32" });
    [box.checked, box.disabled] = [details.keep.on, Boolean(details.keep.by)];
    box.addEventListener("change", () => act("keep", { entry: details.keep.entry, on: box.checked }));
    const words = `Keep this ${details.op ? "op" : "module"} in float32`;
    parts.push(html("label", { class: "amp-setting" }, words, box));
    if (details.keep.by) parts.push(html("p", { class: "amp-muted" }, `Kept already: ${details.keep.by}.`));
  }
  if (details.exclude) {
    const { entry, on, by } = details.exclude;
    const box = html("input", { type: "checkbox", "aria-label": "Leave out of the recipe" });
    [box.checked, box.disabled] = [on, Boolean(by)];
    box.addEventListener("change", () => act("exclude", { entry, on: box.checked }));
    parts.push(html("label", { class: "amp-setting" }, "Leave it out of the recipe", box));
    if (by) parts.push(html("p", { class: "amp-muted" }, `Not from here: ${by}.`));
  }
  if (details.places?.length) {
    const place = menu("Place of the marker", details.places, details.places[0][0], () => {});
    const add = (color) => () => act("mark", { op: details.op, place: Number(place.value), color });
    parts.push(
      html("label", { class: "amp-setting" }, "Put a marker on", place),
      html(
        "div",
        { class: "amp-row amp-markers" },
        button("white_identity", add("white")),
        button("black_identity", add("black")),
      ),
    );
  }
  return parts.length ? [html("h4", {}, "What if"), ...parts] : [];
}

/** Fills the panel anew. The control that had the keyboard's focus has it afterwards too. */
function fillInspector(panel, panels, act, fallback) {
  const nameOf = (control) =>
    control.dataset.focus ?? control.getAttribute("aria-label") ?? control.textContent;
  const focused = panel.contains(document.activeElement) ? nameOf(document.activeElement) : null;
  const { details } = panels;
  let body = guide(panels);
  if (details) {
    const { parts, folding } = explanation(details, act);
    body = [...parts, ...experiments(details, panels, act), ...quantizations(details), ...causes(details, act), folding];
  }
  const scrolled = panel.querySelector(".amp-details");
  const section = html("div", { class: "amp-details", "data-of": panels.selected ?? "" }, ...body);
  const offset = scrolled?.dataset.of === section.dataset.of ? scrolled.scrollTop : 0;
  panel.replaceChildren(html("div", { class: "amp-overview" }, ...overview(panels, act)), section);
  section.scrollTop = offset;
  if (focused !== null) {
    const controls = [...panel.querySelectorAll("button, select, input")];
    (controls.find((control) => nameOf(control) === focused) ?? fallback).focus();
  }
}
