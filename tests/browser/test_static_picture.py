"""The mechanism that all widgets share, on the smallest widget that can have it."""

import base64

from playwright.sync_api import expect

from amptutor.viz.theme import DARK, LIGHT

WIDGET = """
import anywidget
from amptutor.viz.figures import new_figure, to_png
from amptutor.widgets.base import StaticPicture, script, stylesheet

class Card(StaticPicture, anywidget.AnyWidget):
    _esm = script("dom.js") + '''
        const render = ({ el }) => { el.append(html("p", { class: "amp amp-card" }, "<b>")); };
        export default { render };
    '''
    _css = stylesheet()
    inches = 1

    def _picture(self):
        return to_png(new_figure(self.inches, 1))

card = Card()
card
"""


def rgb(color):
    return "rgb({}, {}, {})".format(*bytes.fromhex(color[1:]))


def test_a_widget_is_live_follows_the_theme_and_saves_its_latest_picture(lab):
    notebook = lab.open(WIDGET, "card.inches = 2\ncard._refresh_picture()")
    notebook.run_all()
    card = notebook.output(0).locator(".amp-card")
    expect(card).to_have_text("<b>")
    expect(card).to_have_css("background-color", rgb(LIGHT.paper))
    lab.set_theme("dark")
    expect(card).to_have_css("background-color", rgb(DARK.paper))

    output, _ = notebook.content().cells[0].outputs
    png = base64.b64decode(output.data["image/png"])
    width, height = int.from_bytes(png[16:20]), int.from_bytes(png[20:24])
    assert width == 2 * height
    assert notebook.evaluate("[card.inches, 'two']") == [2, "two"]
