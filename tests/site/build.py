"""Builds the lessons and the manual into _site/ with Sphinx: `make site`.

The pages are gathered in build/site/ under the names that they have in the repository, so a link
that works there works on the site. docs/site/ has the settings, the front page and the styles.
"""

import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

from sphinx.cmd.build import build_main

from tests.site import front_page, runs
from tests.site.lessons import LessonPage, fenced
from tests.tutorials.rebuild import ROOT, execute, find_notebooks

SITE = ROOT / "_site"
_WORK = ROOT / "build" / "site"
_PAGES, _FILES = _WORK / "pages", _WORK / "files"
_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
_REFERENCE = ["glossary", "api", "command_line", "op_classes", "differences"]


def run_notebooks():
    """Those that have not run since their code, or amptutor's, last changed."""
    stale = [path for path in find_notebooks() if not runs.is_kept(path)]
    if stale:
        print(f"Running {len(stale)} of the notebooks. All of them take some minutes.", flush=True)
    with ProcessPoolExecutor(max_workers=2) as pool:
        running = {pool.submit(execute, path): path.name for path in stale}
        for run in as_completed(running):
            print(f"{'Failed:' if run.exception() else 'Ran'} {running[run]}", flush=True)
    failures = [f"{name}: {run.exception()}" for run, name in running.items() if run.exception()]
    if failures:
        sys.exit("\n".join([*failures, "The site is not built. The other runs are kept."]))


def _contents():
    """The manual's pages come in the order of the README's links to them."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    names = sorted(path.stem for path in ROOT.glob("docs/*.md"))
    names.sort(key=lambda name: readme.find(f"docs/{name}.md") % (len(readme) + 1))
    index, *lessons = [f"tutorials/{path.stem}" for path in find_notebooks()]
    sections = {
        "Start": ["README"],
        "Course": [f"Overview <{index}>", *lessons],
        "Manual": [f"docs/{name}" for name in names if name not in [*_REFERENCE, "architecture"]],
        "Reference": [f"docs/{name}" for name in _REFERENCE],
        "Project": ["docs/architecture", "CONTRIBUTING"],
    }
    return "\n\n".join(
        fenced("{toctree}", "\n".join([":hidden:", f":caption: {caption}", "", *entries]))
        for caption, entries in sections.items()
    )


def _write(name, text):
    """Links to notebooks become links to their pages. Other linked files come along."""
    page = _PAGES / name
    page.parent.mkdir(parents=True, exist_ok=True)
    for target in _LINK.findall(text):
        file = (ROOT / name).parent / target
        if file.is_file() and file.suffix not in (".md", ".ipynb"):
            (page.parent / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, page.parent / target)
    text = _LINK.sub(lambda link: re.sub(r"\.ipynb$", ".md", link[0]), text)
    page.write_text(text, encoding="utf-8")


def gather():
    shutil.rmtree(_WORK, ignore_errors=True)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    _write("README.md", readme.replace("# amptutor", "# Install and run", 1))
    for path in [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]:
        _write(path.relative_to(ROOT), path.read_text(encoding="utf-8"))
    for path in find_notebooks():
        _write(f"tutorials/{path.stem}.md", LessonPage(path, _FILES / "tutorials").markdown())
    front = (ROOT / "docs/site/index.md").read_text(encoding="utf-8")
    _write("index.md", f"{front}\n{_contents()}\n")
    front_page.explorer().save(_FILES / "explorer.html")


def render():
    """Sphinx's exit status. A warning, such as for a link that leads nowhere, is a failure."""
    shutil.rmtree(SITE, ignore_errors=True)
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "docs/site"]
    options += ["--doctree-dir", _WORK / "doctrees", "--define", f"html_extra_path={_FILES}"]
    return build_main([*map(str, options), str(_PAGES), str(SITE)])


def main():
    run_notebooks()
    gather()
    if status := render():
        sys.exit(status)
    print(f"The site is built. Open {SITE / 'index.html'}, or copy that folder to any web server.")


if __name__ == "__main__":
    main()
