"""Learners run cells twice, and out of order. No cell may then fail, or tell another story."""

import re
import symtable
from collections import Counter

import pytest

from tests.tutorials.running import code_of, run_lesson, tags
from tests.tutorials.test_notebooks import LESSONS, each_lesson, speed

_RUN_AT_ONCE = ("listcomp", "setcomp", "dictcomp", "genexpr")


def names_of(cell):
    """The globals that a cell assigns, and those that it reads and another cell could replace."""
    top = symtable.symtable(re.sub(r"\bawait ", "", cell.source), "<cell>", "exec")
    assigned = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned()}
    needed, scopes = set(), [(top, False)]
    while scopes:
        scope, runs_later = scopes.pop()
        read = {s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced()}
        needed |= read if runs_later else read - assigned
        for child in scope.get_children():
            scopes.append((child, runs_later or child.get_name() not in _RUN_AT_ONCE))
    return assigned, needed


@each_lesson
def test_a_name_that_cells_share_is_assigned_in_one(path):
    names = [names_of(cell) for cell in code_of(path)]
    assignments = Counter(name for assigned, _ in names for name in assigned)
    assert {name for _, needed in names for name in needed if assignments[name] > 1} == set()


@pytest.mark.xdist_group("tutorials-seed-0")
@pytest.mark.parametrize("path", [pytest.param(p, id=p.stem, marks=speed(p)) for p in LESSONS])
def test_each_cell_prints_the_same_when_it_runs_again_after_all_later_ones(
    path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    lesson = run_lesson(path, 0)
    first_run = dict(lesson.variables)
    try:
        for cell, printed in reversed(list(zip(lesson.cells, lesson.outputs, strict=True))):
            again = lesson.run_cell(cell)
            assert again == printed or {"varies", "install"} & set(tags(cell)), cell.source
    finally:
        lesson.variables.update(first_run)  # Other tests read this run.
