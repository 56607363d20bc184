'''The tutorials' exercises and their checks, in one module for each notebook.

`tutorials/03_coloring.ipynb` says `from amptutor.lessons import coloring as exercises`. Nothing is
registered or imported here, so each module stands alone. They change with the tutorials, and are
no part of the public API.

**A check** tries the learner's answer out, names the first mistake, and returns its praise::

    @exercise
    def check_scale(scale: object) -> str:
        """The scale after one overflow at 1024."""
        require(scale != 1024, "An overflow changes the scale: see `backoff_factor`.")
        require(scale == 512, f"Multiply 1024 by `backoff_factor`; you gave {scale!r}.")
        return "One overflow halves the scale."

Calling it returns a `Feedback` and never raises, so an unsolved exercise cannot stop Run All. It
judges what an answer does, on inputs that separate right from wrong, and says only what is true of
that answer. Users keep copies of old notebooks, so a check keeps its name and its arguments.

**A notebook**, `tutorials/NN_name.ipynb`:

- opens with `# N. Title` and "You will learn", and closes with `## Exercises`, then `## Recap`, a
  cell with `SourceFile("amptutor/...")` (from `reading`), and a "Next" link;
- has as its first code cell the one in `tests/tutorials/first_cell.py`, which installs amptutor;
- goes on, if it needs an extra, with a cell tagged `install` that calls `extras.install_missing`;
- has its imports and `SEED = 0` in a cell tagged `setup`, which is all that its exercises need;
- seeds each experiment with `SEED`, and puts models on `flow.default_device()`;
- can have any cell run again at any time: a name that several cells share is assigned in one, and
  no cell changes what another has made;
- has the learner **Predict.** before a cell, and **Fix.** what fails; marks a contrived setting
  as **Staged.**; claims only what the cell beside the prose shows, on any seed;
- uses the public API with keywords spelled out, and runs in under a minute on two cores;
- writes to stderr only from a cell that is tagged `warns`.

**An exercise** is three cells: the task; a code cell tagged `exercise`, which holds `...` or a
faulty start and whose last statement calls the check; and a Markdown cell tagged `solution`::

    <details><summary>Solution</summary>

    ```python
    scale = 512
    ```

    Why that is right.

    </details>

**Tests** find the notebook by themselves, run it, and give each solution to its check.
`tests/tutorials/test_NN_name.py` adds answers and claims: see `tests/tutorials/running.py`.
`make notebooks ARGS=NN` rebuilds the stored outputs. Add a row to `tutorials/00_index.ipynb`.
'''
