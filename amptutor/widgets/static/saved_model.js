// A widget's model with no kernel behind it. It answers from what widgets/saving recorded.

/** The value that saving/packing.py packed. */
async function unpack(base64) {
  const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const values = [];
  const get = (part) => (Array.isArray(part) ? values[part[0]] : part);
  const readers = {
    text: (text) => text,
    number: Number,
    array: (parts) => parts.map(get),
    object: (parts) => Object.fromEntries(Object.entries(parts).map(([key, part]) => [key, get(part)])),
    bytes: (chunks) => new DataView(bytesOf(chunks.map(get).join("")).buffer),
  };
  for (const [kind, content] of await new Response(stream).json()) values.push(readers[kind](content));
  return values.at(-1);
}

/** Equal requests give equal text, in whatever order their keys come. */
function requestKey(...parts) {
  const isObject = (value) => value?.constructor === Object;
  return JSON.stringify(parts, (_, value) => (isObject(value) ? Object.fromEntries(Object.entries(value).sort()) : value));
}

/** A responder takes a request, and returns the traits that change, or null if it cannot say. */
function recordedResponder({ states = [], moves = [] }) {
  const targets = new Map(moves.map(([origin, kind, content, target]) => [requestKey(origin, kind, content), target]));
  let current = 0;
  return (kind, content) => {
    const target = targets.get(requestKey(current, kind, content)) ?? targets.get(requestKey(null, kind, content));
    if (target === undefined) return null;
    // Equal parts are one object. A trait that no reply changes is the front end's, and stays.
    const changes = Object.entries(states[target]).filter(([name, value]) => value !== states[current][name]);
    current = target;
    return Object.fromEntries(changes);
  };
}

/** The part of anywidget's model that our widgets use. */
class SavedModel {
  constructor({ state, answered }, respond, onRefusal) {
    Object.assign(this, { answered, respond, onRefusal });
    this.values = { ...state };
    this.accepted = { ...state }; // As Python would have them.
    this.listeners = new Map();
  }

  get(name) {
    return this.values[name];
  }

  set(name, value) {
    this.update({ [name]: value });
  }

  save_changes() {
    const changed = this.answered.filter((name) => this.values[name] !== this.accepted[name]);
    if (changed.length) this.ask("set", Object.fromEntries(changed.map((name) => [name, this.values[name]])));
  }

  send(content) {
    queueMicrotask(() => this.ask("send", content));
  }

  on(event, listener) {
    this.listeners.set(event, [...(this.listeners.get(event) ?? []), listener]);
  }

  off(event, listener) {
    this.listeners.set(event, (this.listeners.get(event) ?? []).filter((each) => each !== listener));
  }

  ask(kind, content) {
    const reply = this.respond(kind, content, this);
    this.onRefusal(!reply);
    if (reply) {
      Object.assign(this.accepted, kind === "set" ? content : {}, reply);
      return this.update(reply);
    }
    // Drawn anew, a control goes back to what the rest of the view still shows.
    const restored = Object.entries(this.values).map(([name, value]) => [name, this.answered.includes(name) ? this.accepted[name] : value]);
    this.update(Object.fromEntries(restored.map(([name, value]) => [name, value?.constructor === Object ? { ...value } : value])));
    for (const name of this.answered) this.accepted[name] = this.values[name];
  }

  /** All values change before any listener hears of one, as when a kernel answers. */
  update(changes) {
    const names = Object.keys(changes).filter((name) => changes[name] !== this.values[name]);
    Object.assign(this.values, changes);
    for (const name of names) for (const listener of this.listeners.get(`change:${name}`) ?? []) listener();
  }
}
