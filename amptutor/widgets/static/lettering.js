// Cards are laid out for Arial's widths. Text in a wider font is narrowed until it fits.

const ruler = document.createElement("canvas").getContext("2d");

/** Narrows an SVG text to `room` pixels if it needs more. `font` is its weight and size. */
function fitted(text, room, font) {
  ruler.font = `${font} Arial, "Liberation Sans", Helvetica, sans-serif`; // As in graph.css.
  if (ruler.measureText(text.textContent).width > room) {
    text.setAttribute("textLength", room);
    text.setAttribute("lengthAdjust", "spacingAndGlyphs");
  } else text.removeAttribute("textLength");
  return text;
}
