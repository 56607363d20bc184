// Answers a saved ColoringExplorer from the views of saving/explorer_views.py.
// Each action does what its namesake in exploration.py does, and a test compares the two.

const plain = (text) => text.toLowerCase().replaceAll("_", "");

/** As `_spellings` in search.py. */
function spellingsOf(typed, spellings) {
  const word = plain(typed).replace(/^(torch\.|flow\.)?(nn\.)?(functional\.|f\.)?(?=.)/, "");
  return [word, Object.hasOwn(spellings, word) ? spellings[word] : word, word.replace(/(?<=norm)[123]d$/, "")];
}

class SavedExploration {
  constructor(data) {
    Object.assign(this, { data, query: data.query, selected: data.selected });
    this.enter(data.settings[0], data.settings[0].views[0]);
  }

  enter(setting, view) {
    Object.assign(this, { setting, view });
    this.groups = new Map(setting.groups.map((group) => [group.key, group]));
    this.items = new Map([...setting.units.map((unit) => [unit.key, unit]), ...this.groups]);
    this.cards = new Map(view.cards.map((card) => [card.selected, card]));
  }

  // The actions. Each returns whether it could be done.

  select({ key }) {
    this.selected = key;
    return true;
  }

  move({ by }) {
    const keys = [...this.cards.keys()];
    const place = this.card ? Math.max(0, Math.min(keys.indexOf(this.card) + by, keys.length - 1)) : 0;
    return this.select({ key: keys[place] ?? null });
  }

  reveal({ name }) {
    const unit = this.setting.units.find((each) => each.names.includes(name));
    return !unit || this.goTo(unit);
  }

  search({ query }) {
    this.query = query;
    return this.matches.some((unit) => unit.key === this.selected) || this.next_match({ by: 1 });
  }

  next_match({ by }) {
    const { matches } = this;
    const at = matches.findIndex((unit) => unit.key === this.selected);
    return !matches.length || this.goTo(matches.at((at < 0 ? Math.min(by, 0) : at + by) % matches.length));
  }

  unfold({ key }) {
    const group = this.groups.get(key ?? this.card);
    if (!group) return true;
    if (!this.refold({ open: [...group.around, group.key] })) return false;
    const inside = [...this.cards.keys()].find((card) => this.items.get(card).around.includes(group.key));
    return this.select({ key: inside && this.selected === group.key ? inside : this.selected });
  }

  fold({ key }) {
    const group = this.groups.get(key ?? this.items.get(this.card)?.around.findLast((outer) => this.groups.get(outer)?.canFold));
    return !group || (this.refold({ close: [group.key] }) && this.select(group));
  }

  unfold_all() {
    return this.refold({ open: this.setting.groups.filter((group) => group.isForward).map((group) => group.key) });
  }

  fold_all() {
    return this.refold({ close: [...this.groups.keys()] });
  }

  show({ whole_step }) {
    return this.change(this.setting.preset, whole_step);
  }

  set_preset({ name }) {
    return this.change(name, this.setting.wholeStep);
  }

  reset() {
    return this.data.canReset && this.set_preset({ name: "" });
  }

  // Their parts.

  /** A hit that no saved view shows is selected by the box that hides it. */
  goTo(unit) {
    this.refold({ open: unit.around });
    return this.select(unit);
  }

  change(preset, wholeStep) {
    const setting = this.data.settings.find((each) => each.preset === preset && each.wholeStep === wholeStep);
    if (setting) this.enter(setting, nearest(setting.views, new Set(this.view.opened)));
    return Boolean(setting);
  }

  /** Goes to the most similar view that has these groups open and those closed. */
  refold({ open = [], close = [] }) {
    const families = (keys) => keys.map((key) => this.groups.get(key)).filter((group) => group?.canFold).map((group) => group.family);
    const [opened, closed] = [families(open), families(close)];
    const fits = (view) => opened.every((name) => view.opened.includes(name)) && !closed.some((name) => view.opened.includes(name));
    const wanted = new Set([...this.view.opened, ...opened].filter((name) => !closed.includes(name)));
    const view = nearest(this.setting.views.filter(fits), wanted);
    if (view) this.enter(this.setting, view);
    return Boolean(view);
  }

  cardOf(item) {
    return item && [...item.around, item.key].find((key) => this.cards.has(key));
  }

  get card() {
    return this.cardOf(this.items.get(this.selected));
  }

  get matches() {
    const words = this.query.split(/\s+/).filter(Boolean).map((word) => spellingsOf(word, this.data.spellings));
    const isHit = ({ text }) => text && words.every((word) => word.some((spelling) => text.includes(spelling)));
    return words.length ? this.setting.units.filter(isHit) : [];
  }

  get panels() {
    const { matches, query } = this;
    const at = matches.findIndex((unit) => unit.key === this.selected);
    const hits = query.trim() ? `${matches.length.toLocaleString("en")} ${matches.length === 1 ? "hit" : "hits"}` : "";
    return {
      ...this.view.panels,
      ...this.cards.get(this.card),
      query,
      matches: [...new Set(matches.map((unit) => this.cardOf(unit)).filter(Boolean))],
      found: at < 0 ? hits : `${at + 1} of ${hits}`,
      code: this.setting.code,
      problem: "",
    };
  }
}

function nearest(views, wanted) {
  const distance = ({ opened }) => wanted.size + opened.length - 2 * opened.filter((name) => wanted.has(name)).length;
  return views.reduce((best, view) => (distance(view) < distance(best) ? view : best), views[0]);
}

function respond(data) {
  const exploration = new SavedExploration(data);
  return (_, { action, ...details }, model) => {
    const before = exploration.view.film;
    if (!exploration[action]?.(details)) return null;
    const { film } = exploration.view;
    const reply = { _panels: { ...exploration.panels, answer: model.get("_panels").answer + 1 } };
    if (film !== before) reply._film_text = JSON.stringify(film);
    if (film.steps.length !== before.steps.length) reply._step = film.steps.length - 1;
    return reply;
  };
}
