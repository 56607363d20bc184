// The page around a saved widget. `hosted` is the widget, from host.js.

const FRAMES_PER_SECOND = 6;

function part(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Follows the system's theme, or that of a page which shows this one in a frame. */
function followTheme() {
  const use = (isDark) => {
    document.body.dataset.jpThemeLight = !isDark; // The mark that the widgets' styles look for.
    document.documentElement.style.colorScheme = isDark ? "dark" : "light";
  };
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => use(system.matches);
  system.onchange();
  addEventListener("message", ({ source, data }) => {
    if (source !== parent || !data?.ampTheme) return;
    system.onchange = null;
    use(data.ampTheme === "dark");
  });
}

/** A frame cannot size itself. */
function tellHeight() {
  if (parent === window) return;
  document.body.classList.add("amp-framed");
  const tell = () => parent.postMessage({ ampHeight: Math.ceil(document.body.getBoundingClientRect().height) }, "*");
  new ResizeObserver(tell).observe(document.body);
}

/** Returns the function that shows or hides "needs Python" beside the control that was last used. */
function refusalNote(main) {
  const note = part("p", { className: "amp-refusal", role: "alert", hidden: true });
  main.append(note);
  let place = null;
  for (const name of ["pointerdown", "keydown", "input"]) {
    const remember = ({ target, clientY, clientX }) => {
      const box = target.getBoundingClientRect();
      place = box.height > 100 && clientY ? [clientX, clientY + 8] : [box.left, Math.min(box.bottom, box.top + 100)];
      note.hidden = true;
    };
    addEventListener(name, remember, true);
  }
  return (isRefused) => {
    note.hidden = !isRefused;
    if (!isRefused) return;
    note.textContent = "This needs Python. Run the widget in a notebook to try it.";
    const [[x, y], own] = [place ?? [0, 0], main.getBoundingClientRect()];
    note.style.left = `${Math.max(0, Math.min(x - own.left, own.width - note.offsetWidth))}px`;
    note.style.top = `${Math.min(y + 6 - own.top, own.height - note.offsetHeight)}px`;
  };
}

function replayBar(model, frames) {
  const last = frames.length - 1;
  const slider = part("input", { type: "range", min: 0, max: last, value: last, ariaLabel: "Point in the run" });
  const button = part("button", { type: "button", className: "amp-button" }, "Replay");
  let timer = null;
  const show = (number) => {
    slider.value = number;
    model.update(frames[number]);
    if (number === last) stop();
  };
  const stop = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = slider.valueAsNumber === last ? "Replay" : "Play";
  };
  slider.addEventListener("input", () => (stop(), show(slider.valueAsNumber)));
  button.addEventListener("click", () => {
    if (timer) return stop();
    timer = setInterval(() => show(slider.valueAsNumber + 1), 1000 / FRAMES_PER_SECOND);
    button.textContent = "Pause";
    if (slider.valueAsNumber === last) show(0);
  });
  return part("div", { className: "amp-replay" }, button, slider);
}

const main = document.querySelector("main");
followTheme();
const saved = await unpack(main.dataset.saved);
const responder = saved.responder ? respond(saved.responder_data) : recordedResponder(saved.replies);
const model = new SavedModel(saved, responder, refusalNote(main));
const el = part("div");
if (saved.replay.length > 1) main.append(replayBar(model, saved.replay));
main.append(el, part("p", { className: "amp-muted amp-saved-note" }, `A saved view from amptutor. ${saved.needs_python}`));
await hosted.initialize?.({ model });
await hosted.render({ model, el });
tellHeight();
