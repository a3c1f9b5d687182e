"""The manual's examples run, its links lead somewhere, and its reference matches the interface."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import gpubuf
from gpubuf import Buffer, distributed, gym, sb3, storm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {"": gpubuf, "gym.": gym, "storm.": storm, "sb3.": sb3, "distributed.": distributed}
"""The public modules, by the prefix of their entries in the reference."""
SCOPE = {name: getattr(gpubuf, name) for name in gpubuf.__all__} | {"torch": torch}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


def modules_with_examples():
    for path in sorted((ROOT / "gpubuf").rglob("*.py")):
        if ">>> " in path.read_text("utf-8"):
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_in_docstrings_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), globs=SCOPE, verbose=False)
    assert attempted and not failed


def test_all_that_users_import_has_an_example_in_its_docstring():
    things = [getattr(m, n) for m in (gpubuf, gym, storm, sb3) for n in public_names(m)]
    errors = gpubuf.NotReady, gpubuf.FormatError
    assert not [thing for thing in things if thing not in errors and ">>> " not in thing.__doc__]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_links_lead_somewhere():
    assert not [(page.name, link) for page in PAGES for link in broken_links(page)]


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "## [`One.two`](a.md), three\n```sh\n# comment\n```\n"
        "[](#onetwo-three) [](a.md#onetwo-three) [](#comment) [](a.md#four) [](b.md)"
    )
    assert list(broken_links(page)) == ["#comment", "a.md#four", "b.md"]


def public_names(module):
    own = (k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]


def interface():
    """Everything public, by the name of its entry. A member goes by the base that introduces it."""
    found = {}
    for prefix, module in MODULES.items():
        for name in public_names(module):
            found[prefix + name] = thing = getattr(module, name)
            owners = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("gpubuf")]
            members = {key: owner for owner in owners for key in vars(owner) if key[0] != "_"}
            for key, owner in members.items():
                if not is_option(owner, key):
                    found[f"{prefix}{owner.__name__}.{key}"] = vars(owner)[key]
    return found


def is_option(owner, key):
    """Whether a class attribute is only the default of a dataclass's option."""
    return key in inspect.signature(owner.__init__).parameters and not isinstance(
        vars(owner)[key], property
    )


def options_of(thing):
    """The name, kind and default of each. Attributes and exceptions have none."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    options = inspect.signature(thing).parameters.values()
    return [(o.name, o.kind, o.default) for o in options if o.name not in ("self", "cls")]


def faults_of_reference():
    """An entry is a table row that begins with a name or a call, and goes on to describe it."""
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    entries = dict(re.findall(r"^\| `([\w.]+)(?:\((.*?)\))?` \| \S.* \|$", reference, re.MULTILINE))
    public = interface()
    faults = [f"{name} has no entry" for name in public if name not in entries]
    for name, call in entries.items():
        if name not in public:
            faults.append(f"{name} does not exist")
        elif options_of(eval(f"lambda {call}: None", dict(SCOPE))) != options_of(public[name]):
            faults.append(f"{name} has other options")
    return faults


def test_the_reference_has_an_exact_entry_for_everything_public():
    assert not faults_of_reference()


@pytest.mark.parametrize(
    ("owner", "name", "value", "fault"),
    [  # The page holds each of these words, but in the entry of something else.
        (Buffer, "epoch", lambda self: None, "Buffer.epoch has no entry"),
        (Buffer, "clear", lambda self, mask=None: None, "Buffer.clear has other options"),
        (Buffer, "steps", lambda self, env=1, keys=None: None, "Buffer.steps has other options"),
        (gpubuf.Clips, "gamma", property(), "Clips.gamma has no entry"),
        (gym.Recorder, "save", lambda self: None, "gym.Recorder.save has no entry"),
        (storm.ReplayBuffer, "frozen", property(), "storm.ReplayBuffer.frozen has no entry"),
        (distributed, "shard", lambda group=None, seed=0: 0, "distributed.shard has other options"),
        (gym, "__all__", ["Recorder"], "gym.fields_for does not exist"),
    ],
)
def test_a_change_that_the_reference_lacks_is_found(owner, name, value, fault, monkeypatch):
    before = faults_of_reference()
    monkeypatch.setattr(owner, name, value, raising=False)
    assert set(faults_of_reference()) - set(before) == {fault}
