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

/** The children for a name that wraps between its parts. */
const breakable = (name) => name.split(/(?<=[./_])(?!\d)/).flatMap((part) => [part, html("wbr")]);
