import nbformat
from nbclient import NotebookClient

SET_UP = """
import amptutor as flow
class Square(flow.nn.Graph):
    def build(self, x):
        return x @ x
graph, x = Square(), flow.ones(2, 2)
"""
PICTURES = {
    "graph.explain(x)\ndone = True": 1,
    "graph.explain(x)": 1,
    "graph.explain(x);": 0,
    "plan = graph.explain(x)\ndone = True": 0,
    "count = len(graph.explain(x).ops)": 0,
    "def check():\n    graph.explain(x)\ncheck()": 0,
}


def test_a_bare_explain_draws_once_wherever_it_stands_in_a_cell():
    cells = [nbformat.v4.new_code_cell(source) for source in (SET_UP, *PICTURES)]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=120).execute()
    drawn = {
        cell.source: sum("image/svg+xml" in output.get("data", ()) for output in cell.outputs)
        for cell in notebook.cells[1:]
    }
    assert drawn == PICTURES
