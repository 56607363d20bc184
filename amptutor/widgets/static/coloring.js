// The ColoringExplorer's view: the steps above, the graph and its panel, the code below.

const SECONDS_PER_STEP = 2.5;

// What a fill means, in the order of the legend. Only those on the screen are listed.
const STATE_MEANINGS = {
  float32: "float32",
  other: "another dtype",
  black: "black: stays float32",
  reach: "reach: black could spread here",
  candidate: "candidate: leads to a white op",
  open: "undecided",
  blank: "not measured",
};

let parsed = { text: null, film: null };

/** The model's film: the same object for as long as it does not change. */
function filmOf(model) {
  const text = model.get("_film_text");
  if (text !== parsed.text) parsed = { text, film: JSON.parse(text) };
  return parsed.film;
}

/** A sweep's name can give way in a narrow window, and leave its number. */
function stepButton(title, onClick) {
  const [, always, name] = title.match(/^(\d+|.*)(.*)/);
  const element = button(always, onClick, { "aria-label": title, title });
  element.append(html("span", { class: "amp-sweep-name" }, name));
  return element;
}

function stepper(model) {
  let timer = null;
  const last = () => filmOf(model).steps.length - 1;
  const go = (step) => {
    model.set("_step", Math.max(0, Math.min(step, last())));
    model.save_changes();
  };
  const stop = () => {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  };
  const jump = (step) => (stop(), go(step));
  const advance = () => {
    go(model.get("_step") + 1);
    if (model.get("_step") === last()) stop();
  };
  const start = () => {
    timer = setInterval(advance, SECONDS_PER_STEP * 1000);
    play.textContent = "Pause";
    if (model.get("_step") === last()) go(0);
    else advance();
  };
  const play = button("Play", () => (timer ? stop() : start()), { class: "amp-button amp-play" });
  const nudge = (words, name, by) =>
    button(words, () => jump(model.get("_step") + by), { "aria-label": name, title: name });
  const [previous, next] = [nudge("‹", "Previous step", -1), nudge("›", "Next step", 1)];
  const steps = html("div", { class: "amp-segments amp-steps", role: "group", "aria-label": "Steps" });
  const sentence = html("p", { class: "amp-sentence", "aria-live": "polite" });

  function show() {
    const [all, current] = [filmOf(model).steps, model.get("_step")];
    if (steps.textContent !== all.map((step) => step.title).join("")) {
      steps.replaceChildren(...all.map((step, index) => stepButton(step.title, () => jump(index))));
    }
    // A step that was observed as it ran has at most two looks, and nothing to play.
    play.hidden = previous.hidden = next.hidden = all[0].isFinished;
    row.hidden = all.length < 2;
    sentence.classList.toggle("amp-brief", all[0].isFinished);
    [...steps.children].forEach((each, index) => each.setAttribute("aria-pressed", index === current));
    previous.setAttribute("aria-disabled", current === 0);
    next.setAttribute("aria-disabled", current === last());
    sentence.replaceChildren(`${all[current].sentence} `, html("strong", {}, all[current].tally));
  }
  const row = html("div", { class: "amp-row" }, play, previous, next, steps);
  return { elements: [row, sentence], show, stop };
}

function toolbar(canvas, act) {
  const views = [false, true].map((whole_step) =>
    button(whole_step ? "Training step" : "Forward", () => act("show", { whole_step })),
  );
  const switcher = html("div", { class: "amp-segments", role: "group", "aria-label": "View" }, ...views);
  const search = html("input", {
    type: "search",
    class: "amp-field",
    placeholder: "Find name, class, dtype",
    "aria-label": "Search",
    title: "Such as fc1, BatchNorm, black, half or cast. Enter goes to the next hit.",
  });
  search.addEventListener("input", () => act("search", { query: search.value }));
  search.addEventListener("keydown", (event) => {
    if (event.key === "Enter") act("next_match", { by: event.shiftKey ? -1 : 1 });
  });
  const culprit = button("Culprit", () => act("reveal", { name: culprit.value }), { title: "Go to the culprit" });
  const found = html("span", { class: "amp-muted amp-found-count", role: "status" });
  const zoom = (words, name, factor) =>
    button(words, () => canvas.zoom(factor), { "aria-label": name, title: name });
  const element = html(
    "div",
    { class: "amp-row amp-toolbar" },
    switcher,
    culprit,
    search,
    found,
    html(
      "div",
      { class: "amp-segments" },
      button("Fold all", () => act("fold_all")),
      button("Unfold all", () => act("unfold_all")),
    ),
    html(
      "div",
      { class: "amp-segments" },
      zoom("−", "Zoom out", 0.8),
      zoom("+", "Zoom in", 1.25),
      button("Fit", () => canvas.fit()),
    ),
  );
  function show(panels) {
    [culprit.hidden, culprit.value] = [!panels.culprit, panels.culprit];
    switcher.hidden = !panels.canTrain;
    views.forEach((view, index) => view.setAttribute("aria-pressed", index === +panels.wholeStep));
    if (document.activeElement !== search) search.value = panels.query;
    found.textContent = panels.found;
  }
  return { element, show };
}

function legendEntries(film, step, panels) {
  const entry = (sign, words) => html("span", {}, sign, words);
  const swatch = (name, state = "") => html("i", { class: name, "data-state": state });
  const looks = film.cards.filter((card) => card.kind !== "value").map((card) => card.looks[step]);
  const states = new Set(looks.flatMap((look) => [look.state, ...(look.shares ?? []).map(([s]) => s)]));
  const entries = Object.entries({ half: panels.halfName, ...STATE_MEANINGS })
    .filter(([state]) => states.has(state))
    .map(([state, words]) => entry(swatch("amp-swatch", state), words));
  const painted = film.steps[step].legend.map(([colors, words]) =>
    entry(paint(swatch("amp-swatch", "painted"), colors), words),
  );
  if (painted.length) {
    entries.splice(0, entries.length, ...painted);
    if (states.has("blank")) entries.push(entry(swatch("amp-swatch", "blank"), STATE_MEANINGS.blank));
  }
  const barMeaning = film.steps[step].isFinished ? panels.barMeaning : "its ops, by their fills";
  const marks = [
    [film.cards.some((card) => card.kind === "folded"), "amp-key-bar", `in a folded box, ${barMeaning}`],
    [film.steps[step].isFinished && panels.casts[0], "amp-key-cast", "a cast that AMP inserted"],
    [film.steps[step].isFinished && panels.quantizations.some(Boolean), "amp-key-cast amp-quantization", panels.quantizationMeaning],
    [looks.some((look) => look.isNew), "amp-key-new", "added by this sweep"],
    [panels.lit.length > 1, "amp-key-lit", "the path of the color"],
    [panels.matches.length, "amp-key-found", "found"],
    [film.frames.some((frame) => frame.kind === "region"), "amp-key-region", "an auto_cast region"],
  ];
  for (const [isShown, name, words] of marks) if (isShown) entries.push(entry(swatch(name), words));
  if (film.cards.some((card) => card.forced)) {
    entries.push(entry(html("i", { class: "amp-key-kept" }, "kept"), "in float32, as if black"));
  }
  if (panels.wholeStep) entries.push(entry(html("b", {}, "∂"), "the gradient of"));
  return entries;
}

function codeBox(act, afterReset) {
  const code = html("pre", { tabindex: 0, "aria-label": "Code to paste" });
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      // A page that is not served securely has no clipboard.
      getSelection().selectAllChildren(code);
      copy.textContent = "Press Ctrl+C";
    }
  });
  const reset = button("Undo all changes", () => (act("reset"), afterReset.focus()));
  const heading = html("span", {}, html("strong", {}, "Code to paste. "), "Run it to make your graph as shown here.");
  const row = html("div", { class: "amp-row" }, heading, copy, reset);
  const element = html("div", { class: "amp-code" }, row, code);
  function show(panels) {
    element.hidden = !panels.code;
    if (code.textContent !== panels.code) copy.textContent = "Copy";
    code.textContent = panels.code;
  }
  return { element, show };
}

function render({ model, el }) {
  if (filmOf(model).table) return el.append(html("pre", {}, filmOf(model).table));

  let anchors = [];
  let [latestAction, unfolded] = [null, null];
  const act = (action, details = {}) => {
    // What was clicked stays under the pointer. A new view of the whole starts from its top.
    const { selected, details: shown } = model.get("_panels");
    const visible = filmOf(model).cards.map((card) => card.key);
    const isFresh = ["show", "fold_all", "unfold_all"].includes(action);
    anchors = isFresh ? [] : [details.key, action === "fold" && shown?.aroundKey, selected, ...visible];
    latestAction = action;
    unfolded = action === "unfold" ? (details.key ?? selected) : null;
    model.send({ action, ...details });
  };
  const canvas = new GraphCanvas(act);
  const [steps, tools, code] = [stepper(model), toolbar(canvas, act), codeBox(act, canvas.element)];
  const inspector = html("div", { class: "amp-inspector" });
  const legend = html("div", { class: "amp-row amp-legend" });
  const problems = html("div", { role: "alert" });
  const stage = html("div", { class: "amp-stage" }, tools.element, canvas.element);
  const main = html("div", { class: "amp-main" }, stage, inspector);
  // A little taller than usual, if that shows all of the graph.
  const needed = Math.ceil(filmOf(model).size[1] * READABLE_SCALE) + 2 * MARGIN + 46;
  if (filmOf(model).steps.at(-1).legend.length) main.style.setProperty("--amp-height", "520px");
  else if (needed > 660 && needed < 820) main.style.setProperty("--amp-height", `${needed}px`);
  const root = html(
    "div",
    { class: "amp amp-card amp-coloring" },
    ...steps.elements,
    main,
    legend,
    problems,
    code.element,
  );
  el.append(root);

  let shownPanels = null;
  function update() {
    const [film, step, panels] = [filmOf(model), model.get("_step"), model.get("_panels")];
    if (step >= film.steps.length) return;
    const keptSelection = canvas.selected === panels.selected;
    canvas.selected = panels.selected;
    if (film !== canvas.film) canvas.draw(film, anchors);
    canvas.showStep(step);
    canvas.highlight(panels);
    steps.show();
    legend.replaceChildren(...legendEntries(film, step, panels));
    if (panels !== shownPanels) {
      shownPanels = panels;
      // A click selects what is in sight already. These take the reader somewhere.
      const zooms = ["search", "next_match", "reveal", "move", "mark"].includes(latestAction);
      if (unfolded) canvas.showFrame(unfolded);
      if (latestAction === "select") canvas.magnifySelected();
      else if (latestAction && !(unfolded && keptSelection)) canvas.showSelected({ zooms });
      tools.show(panels);
      code.show(panels);
      fillInspector(inspector, panels, act, canvas.element);
      const texts = [panels.problem, ...panels.warnings].filter(Boolean);
      problems.replaceChildren(...texts.map((text) => html("p", { class: "amp-problem" }, text)));
    }
    Object.assign(root.dataset, { step, answer: panels.answer });
  }
  // Every answer of the kernel has new panels, also one that brings a film.
  model.on("change:_panels", update);
  model.on("change:_step", update);
  update();
  return () => {
    steps.stop();
    canvas.observer.disconnect();
  };
}

export default { render };
