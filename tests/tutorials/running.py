"""Runs a tutorial's own code in this process, so that tests can look at its variables.

`test_notebooks.py` finds every notebook. For `tutorials/NN_name.ipynb` it reads two tables of
answers from `tests/tutorials/test_NN_name.py`, which also holds the notebook to its claims::

    pytestmark = pytest.mark.slow

    # For each check: code that takes the solution's place. At least three, unlike the solution.
    RIGHT_ANSWERS = {"check_scale": ["scale = 2**9", "scale = 1024 / 2", "scale = '512'"]}
    # At least five, each with words that its feedback must have.
    WRONG_ANSWERS = {"check_scale": [("scale = 1024", "changes the scale")]}

    def test_scaling_fixes_the_underflow(lesson):  # Runs on three seeds.
        assert lesson.unscaled_accuracy < 0.2 < 0.9 < lesson.scaled_accuracy

`lesson` has the notebook's variables after Run All with `SEED` replaced. One run serves all the
tests of a seed, so they should only read it.
"""

import ast
import asyncio
import contextlib
import functools
import inspect
import io
import re
import warnings
from dataclasses import dataclass

import nbformat

SEEDS = (0, 1, 2)


def tags(cell):
    return cell.metadata.get("tags", [])


def cells_of(path):
    return nbformat.read(path, as_version=4).cells


def code_of(path):
    return [cell for cell in cells_of(path) if cell.cell_type == "code"]


@dataclass(frozen=True)
class Exercise:
    name: str  # of its check
    start: str  # the cell as the learner finds it, less the call of the check
    call: str
    solution: str


def exercises_of(path):
    cells, found = cells_of(path), []
    for cell, following in zip(cells, [*cells[1:], None], strict=True):
        if "exercise" in tags(cell):
            *start, call = ast.parse(cell.source).body
            name = call.value.func.attr
            assert following and "solution" in tags(following), f"{name} has no solution cell"
            assert following.source.startswith("<details>"), f"{name}'s solution is not folded"
            (solution,) = re.findall(r"```python\n(.*?)```", following.source, flags=re.DOTALL)
            found.append(Exercise(name, ast.unparse(start), ast.unparse(call), solution))
    return found


class Lesson:
    """A notebook after Run All. Its variables are attributes, and `printed` is what it printed.

    Each of `constants` replaces the value that the notebook assigns to that name. With `only`, just
    the cells with that tag run.
    """

    def __init__(self, path, only=None, **constants):
        self.variables = {"__name__": "__main__", "display": lambda *shown: None}
        self.constants, self._unused = constants, set(constants)
        self.cells = [cell for cell in code_of(path) if only is None or only in tags(cell)]
        self.outputs = [self.run_cell(cell) for cell in self.cells]
        assert not self._unused, f"{path.name} does not set {sorted(self._unused)}"
        self.printed = "".join(self.outputs)

    def run_cell(self, cell):
        """Runs one cell, and returns what it prints."""
        tree = ast.parse(cell.source)
        self._unused -= _replace_constants(tree, self.constants)
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.simplefilter("ignore" if "warns" in tags(cell) else "default")
            _run(tree, self.variables)
        return printed.getvalue()

    def __getattr__(self, name):
        if name not in self.variables:
            raise AttributeError(f"The notebook has no variable {name!r}.")
        return self.variables[name]

    def answer(self, exercise, code):
        """The feedback that a learner gets who adds `code` to the exercise's cell."""
        variables = dict(self.variables)
        _run(ast.parse(f"{exercise.start}\n{code}"), variables)
        return eval(exercise.call, variables)


@functools.cache
def run_lesson(path, seed):
    is_paced = any("STEPS_PER_SECOND =" in cell.source for cell in code_of(path))
    return Lesson(path, SEED=seed, **({"STEPS_PER_SECOND": None} if is_paced else {}))


@functools.cache
def ready_for_exercises(path):
    """The notebook after its `setup` cell alone, or after Run All if no cell has that tag."""
    has_setup = any("setup" in tags(cell) for cell in code_of(path))
    return Lesson(path, only="setup") if has_setup else run_lesson(path, 0)


def _replace_constants(tree, constants):
    replaced = set()
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if name in constants:
                statement.value = ast.copy_location(ast.Constant(constants[name]), statement.value)
                replaced.add(name)
    return replaced


def _run(tree, variables):
    code = compile(tree, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    result = eval(code, variables)
    if inspect.iscoroutine(result):
        asyncio.run(result)
