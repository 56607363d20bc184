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

Calling it returns a `Feedback` and never raises, so an unsolved exercise cannot stop Run All.

**A notebook**, `tutorials/NN_name.ipynb`:

- opens with `# N. Title` and "You will learn", and closes with `## Exercises` and a "Next" link;
- sets `SEED = 0` in its first code cell, seeds each experiment with it, and puts models on
  `flow.default_device()`;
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
`tests/tutorials/test_NN_name.py` adds wrong answers and claims: see `tests/tutorials/running.py`.
`make notebooks ARGS=NN` rebuilds the stored outputs. Add a row to `tutorials/00_index.ipynb`.
'''
