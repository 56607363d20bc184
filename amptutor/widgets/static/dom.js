// Building elements without parsing markup, so that a name from the user's model stays text.

/** An HTML element. Children are elements or strings. */
function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** An SVG element. Children are elements or strings. */
function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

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
