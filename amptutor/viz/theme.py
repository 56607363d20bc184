"""The colors of every picture and widget.

They start from Okabe and Ito's palette, whose hues stay apart under the common kinds of color
blindness. A static picture brings its own paper and uses `LIGHT`; an SVG turns dark with its page.
A widget follows the page, through the CSS variables that are made here.
"""

import colorsys
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Palette:
    """Colors by role. In CSS, `ink` is `var(--amp-ink)`, and so on."""

    paper: str
    panel: str  # Set off from the paper: buttons, tooltips, clusters.
    ink: str
    muted: str  # Secondary text.
    grid: str
    border: str
    alert: str  # Overflows and skips.
    blue: str
    orange: str
    green: str
    purple: str
    sky: str
    gray: str


LIGHT = Palette(
    paper="#ffffff",
    panel="#f3f4f6",
    ink="#1f2328",
    muted="#59636e",
    grid="#e6e8eb",
    border="#b8bec6",
    alert="#d55e00",
    blue="#0072b2",
    orange="#e69f00",
    green="#009e73",
    purple="#cc79a7",
    sky="#56b4e9",
    gray="#59636e",
)
DARK = Palette(
    paper="#15181c",
    panel="#262b31",
    ink="#e6e9ed",
    muted="#a3adb8",
    grid="#2c3138",
    border="#545d68",
    alert="#ff8a4c",
    blue="#4aa8e8",
    orange="#f0b429",
    green="#2fc79b",
    purple="#e199c1",
    sky="#a5dcfa",
    gray="#a3adb8",
)

# The order in which overlaid curves take their colors.
SERIES = ("blue", "orange", "green", "purple", "sky", "gray")

# How JupyterLab, VS Code and Colab each say that their theme is dark.
_DARK_PAGES = ('body[data-jp-theme-light="false"]', "body.vscode-dark", 'html[theme="dark"]')


def css_variables() -> str:
    """A style sheet that gives each element of class `amp` the palette that suits its page."""
    on_dark_page = ", ".join(f"{page} .amp" for page in _DARK_PAGES)
    return _rule(".amp", LIGHT) + _rule(on_dark_page, DARK)


def page_variables() -> str:
    """The same for a page of our own, which follows the reader's system."""
    return f"{_rule('.amp', LIGHT)}@media (prefers-color-scheme: dark) {{{_rule('.amp', DARK)}}}"


def darkened(color: str) -> str:
    """A "#rrggbb" color for the dark theme: the same hue, and the opposite lightness."""
    if color == LIGHT.paper:
        return DARK.paper
    hue, lightness, saturation = colorsys.rgb_to_hls(*(n / 255 for n in bytes.fromhex(color[1:])))
    parts = colorsys.hls_to_rgb(hue, 0.09 + 0.91 * (1 - lightness) ** 1.2, 0.8 * saturation)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def _rule(selector: str, palette: Palette) -> str:
    variables = "".join(f"  --amp-{role}: {color};\n" for role, color in asdict(palette).items())
    variables += (
        f"  --amp-darkness: {100 * (palette is DARK)}%;\n"  # For mixing a color's two forms.
    )
    return f"{selector} {{\n{variables}}}\n"
