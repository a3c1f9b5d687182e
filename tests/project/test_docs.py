"""The manual's examples run, its links lead somewhere, and it names the whole interface."""

import inspect
import re
from pathlib import Path

import pytest

import gpubuf
from gpubuf import distributed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_names_every_public_name_and_option():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    public = [getattr(gpubuf, name) for name in gpubuf.__all__]
    public += [getattr(distributed, name) for name in distributed.__all__]
    for thing in public:
        assert thing.__name__ in reference
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            for option in inspect.signature(thing).parameters:
                assert option in reference, (thing.__name__, option)
