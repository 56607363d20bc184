// Keeps each saved widget's frame as tall as the widget, and in the page's theme.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const widgetFrames = () => [...document.querySelectorAll("iframe.widget")];

function shareTheme() {
  const chosen = document.body.dataset.theme;
  const isDark = chosen === "dark" || (chosen !== "light" && systemIsDark.matches);
  const theme = isDark ? "dark" : "light";
  document.body.dataset.jpThemeLight = !isDark; // Cells' outputs are styled for JupyterLab's mark,
  document.documentElement.style.colorScheme = theme; // and drawings follow the color scheme.
  for (const frame of widgetFrames()) frame.contentWindow.postMessage({ ampTheme: theme }, "*");
}

/** CSS cannot tell a table of sentences, which a phone shows row under row, from one of numbers. */
function markTable(table) {
  const titles = [...table.querySelectorAll("th")].map((cell) => cell.textContent);
  const cells = [...table.querySelectorAll("td")];
  for (const cell of cells) {
    cell.dataset.title = titles[cell.cellIndex] ?? "";
    cell.classList.toggle("brief", cell.textContent.trim().length <= 16); // Such as `--device` or 6e-8.
  }
  const long = cells.filter((cell) => cell.textContent.length > 28);
  const isWordy = long.length > cells.length / 8 || long.some((cell) => cell.cellIndex > 0);
  table.classList.toggle("wordy", isWordy);
  const isNumbered = cells.every((cell) => cell.cellIndex > 0 || /^\d*$/.test(cell.textContent.trim()));
  table.classList.toggle("numbered", isNumbered);
  table.classList.toggle("labeled", titles.length - isNumbered > 2);
}

addEventListener("message", ({ source, data }) => {
  const frame = widgetFrames().find((each) => each.contentWindow === source);
  if (!frame || !data?.ampHeight) return;
  frame.style.height = `${data.ampHeight}px`;
  shareTheme();
});

addEventListener("DOMContentLoaded", () => {
  new MutationObserver(shareTheme).observe(document.body, { attributeFilter: ["data-theme"] });
  systemIsDark.addEventListener("change", shareTheme);
  shareTheme();
  document.querySelectorAll("table.docutils").forEach(markTable);
});
