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
  // CSS cannot tell a cell of sentences, which needs width, from one of a number.
  for (const cell of document.querySelectorAll("td")) cell.classList.toggle("wordy", cell.textContent.length > 45);
});
