"""Sphinx's settings. `make site` gathers the pages, in tests/site/build.py."""

from amptutor.viz.theme import DARK, LIGHT

project = html_title = "amptutor"
extensions = ["myst_parser", "sphinx_copybutton"]
myst_enable_extensions = ["attrs_block"]
myst_heading_anchors = 4  # As on GitHub, so that a link to a section works in both places.
highlight_language = "text"
smartquotes = False

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_favicon = "static/icon.svg"
html_copy_source = html_show_copyright = html_use_index = False
pygments_style, pygments_dark_style = "default", "github-dark"


def _colors(palette):
    """The pages have the widgets' colors."""
    return {
        "color-background-primary": palette.paper,
        "color-background-secondary": f"color-mix(in srgb, {palette.panel} 55%, {palette.paper})",
        "color-background-border": palette.grid,
        "color-foreground-primary": palette.ink,
        "color-foreground-secondary": palette.muted,
        "color-foreground-muted": palette.muted,
        "color-brand-primary": palette.blue,
        "color-brand-content": palette.blue,
        "color-brand-visited": palette.blue,
        "color-code-background": "var(--color-background-secondary)",
        "color-half": palette.orange,
    }


html_theme_options = {
    "light_css_variables": _colors(LIGHT),
    "dark_css_variables": _colors(DARK),
    "top_of_page_buttons": [],
}
