from pathlib import Path

import pytest

from dataflow.targets import TargetError, load_target
from dataflow.worker.allowed import Allowed

TELLTALE = "import pathlib; pathlib.Path('imported').touch()\ndef f(): pass\n"
FILES = {
    "home/mine.py": """
import functools, os
from os import getcwd
from pathlib import Path
def f(): pass
class Solver:
    @staticmethod
    def solve(): pass
bound = functools.partial(f)
borrowed = functools.partial(os.getcwd)
""",
    "home/space/inner/deep.py": "def f(): pass",
    "home/env/pyvenv.cfg": "",
    "home/env/lib/installed.py": TELLTALE,
    "away/outer/__init__.py": TELLTALE,
    "away/outer/sub/__init__.py": "def f(): pass",
    "away/outer_too.py": TELLTALE,
}


@pytest.fixture(autouse=True)
def home(folder, monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("home/linked.py").symlink_to(folder / "away/outer_too.py")
    monkeypatch.syspath_prepend(folder / "away")
    monkeypatch.syspath_prepend(folder / "home/env/lib")
    monkeypatch.chdir("home")


@pytest.mark.parametrize(
    ("target", "allow"),
    [
        ("mine:f", []),
        ("mine.py:f", []),
        ("mine:Solver.solve", []),
        ("mine:bound", []),
        ("space.inner.deep:f", []),
        ("outer.sub:f", ["outer"]),
        ("outer.sub:f", ["outer.sub"]),
        ("outer_too:f", ["../away"]),
        ("installed:f", ["env/lib"]),
        ("math:sqrt", ["math"]),
        ("operator:add", ["operator"]),
    ],
)
def test_what_is_allowed_is_loaded(target, allow):
    assert callable(load_target(target, Allowed(allow)))


@pytest.mark.parametrize(
    ("target", "allow"),
    [
        ("os:getcwd", []),
        ("sys:exit", []),
        ("mine:os.getcwd", []),
        ("mine:getcwd", []),
        ("mine.py:getcwd", []),
        ("mine:borrowed", []),
        ("mine:Path.cwd", []),
        ("mine:f.__globals__.clear", []),
        ("installed:f", []),
        ("env.lib.installed:f", []),
        ("env/lib/installed.py:f", []),
        ("linked:f", []),
        ("outer.sub:f", []),
        ("../away/outer_too.py:f", []),
        ("outer.sub:f", ["../away/outer/sub"]),
        ("outer_too:f", ["outer"]),
        ("mine:f", ["outer"]),
    ],
)
def test_the_rest_is_refused_before_it_runs(target, allow):
    with pytest.raises(TargetError, match="not allowed"):
        load_target(target, Allowed(allow))
    assert not Path("imported").exists()


def test_a_mistyped_path_is_an_error():
    with pytest.raises(TargetError, match="Cannot allow"):
        Allowed(["../awya"])
