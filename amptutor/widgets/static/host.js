// How every widget gets on with JupyterLab. This file comes last, and wraps the widget's own export.

// A widget keeps plain keys, which JupyterLab would take for commands on cells, and leaves it
// Ctrl+S and the like. JupyterLab looks for this mark on each key press, so it is set just before.
function shareKeys({ target, key, ctrlKey, metaKey, shiftKey }) {
  if (!target.closest?.(".amp")) return;
  const runsCell = key === "Enter" && shiftKey && !target.matches("input:read-write, textarea");
  target.toggleAttribute("data-lm-suppress-shortcuts", !(ctrlKey || metaKey || runsCell));
}

// Each widget loads this file anew, and one listener serves them all.
window.removeEventListener("keydown", window.ampShareKeys, true);
window.addEventListener("keydown", (window.ampShareKeys = shareKeys), true);

// Named, so that saved_page.js can show it with no JupyterLab.
const hosted = {
  ...ownExport,
  render(context) {
    // After a restart, ipywidgets would mark the view so, but anywidget drops its listener.
    const markDead = () => context.el.classList.add("jupyter-widgets-disconnected");
    context.model.on("comm_live_update", markDead);
    return ownExport.render(context);
  },
};

export default hosted;
