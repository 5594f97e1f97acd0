"""All the user's code that a run can reach counts, with the variables that it refers to."""

import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from crashing import Crash, Crashes, Recorder
from support import assert_identical, load_module, named

import dataflow as df
from dataflow.storage.checkpoints import checkpointer

HEADER = """
import contextlib, dataclasses, functools, logging, random, time
import numpy as np
import dataflow as df
"""
LOOP = """
@df.function
def solve():
    total = 0.0
    for i in range(60):
{}
    return total
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Makes a module, as a new process would, whose `solve` has this loop body."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    numbers = itertools.count()

    def loaded(source, body, library=""):
        checkpointer._left_changed.clear()
        sys.modules.pop("own_library", None)
        (tmp_path / "own_library.py").write_text(library)
        path = tmp_path / f"program_{next(numbers)}.py"
        loop = LOOP.format(textwrap.indent(body, " " * 8))
        path.write_text(HEADER + textwrap.dedent(source) + loop)
        return load_module(path)

    yield loaded
    sys.modules.pop("own_library", None)


HELPERS = {
    "function": "def helper(x): return EDIT * x",
    "global": "RATE = EDIT\ndef helper(x): return RATE * x",
    "item": "RATES = {'a': [EDIT]}\ndef helper(x): return RATES['a'][0] * x",
    "array": "RATES = np.full(9999, EDIT)\ndef helper(x): return RATES[-1] * x",
    "two deep": "def inner(x): return EDIT\ndef helper(x): return sum(inner(k) for k in [x])",
    "default": "def helper(x, rate=EDIT): return rate * x",
    "closure": "def make(k): return lambda x: k * x\nhelper = make(EDIT)",
    "partial": "helper = functools.partial(pow, exp=EDIT)",
    "cached": "@functools.cache\ndef helper(x): return EDIT * x",
    "table": "STEPS = [lambda x: EDIT * x]\ndef helper(x): return STEPS[0](x)",
    "by name": "def inner(x): return EDIT\ndef helper(x): return globals()['in' + 'ner'](x)",
    "method": "class A:\n def f(self, x): return EDIT * x\nhelper = A().f",
    "inherited": "class A:\n def __call__(s, x): return EDIT\nclass B(A): ...\nhelper = B()",
    "property": "class A:\n rate = property(lambda s: EDIT)\ndef helper(x): return A().rate",
    "static": "class A:\n @staticmethod\n def f(x): return EDIT\ndef helper(x): return A.f(x)",
    "field": "@dataclasses.dataclass\nclass A:\n r: int = EDIT\ndef helper(x): return A().r",
    "converted": "@df.function\ndef inner(x): return EDIT\ndef helper(x): return inner(x)",
    "manager": (
        "@contextlib.contextmanager\ndef rate(): yield EDIT\n"
        "def helper(x):\n with rate() as r: return r"
    ),
    "seed": "RNG = np.random.default_rng(EDIT)\ndef helper(x): return RNG.random()",
    "module": "import own_library\ndef helper(x): return own_library.rate(x)",
    "late import": "def helper(x):\n from own_library import rate\n return rate(x)",
}
CALLS = {
    "try": ("", "try: total += helper(i)\nexcept ValueError: pass"),
    "op": ("\n@df.op(pure=True)\ndef step(x): return helper(x)", "total += step(i)"),
    "direct": ("", "total += helper(i)"),
    "method": (
        "\nclass Model:\n def __getitem__(self, x): return helper(x)\nMODEL = Model()",
        "total += MODEL[i]",
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("helper", HELPERS)
def test_an_edit_to_a_helper_is_refused_however_it_is_reached(load, tmp_path, helper, call):
    def version(number):
        source = HELPERS[helper].replace("EDIT", str(number)) + CALLS[call][0]
        return load(source, CALLS[call][1], f"def rate(x): return {number} * x").solve

    with pytest.raises(Crash):
        Crashes().once(version(2), checkpoint=tmp_path / "saved")
    with pytest.raises(df.CheckpointError) as caught:
        df.run(version(3), checkpoint=tmp_path / "saved")
    assert caught.value.cause == "mismatch"
    result = df.run(version(2), checkpoint=tmp_path / "saved", log=(log := Recorder()))
    assert named(log.events, "checkpoint.resumed") and result == version(2)()


STATEFUL = {
    "global": "N = 0\ndef helper(x):\n global N\n N += x\n return N",
    "new global": "def helper(x):\n global N\n N = N + x if x else 0\n return N",
    "list": "SEEN = []\ndef helper(x):\n SEEN.append(x)\n return sum(SEEN)",
    "array": "SUM = np.zeros(9999)\ndef helper(x):\n SUM[0] += x\n return SUM[0]",
    "default": "def helper(x, seen=[]):\n seen.append(x)\n return len(seen)",
    "attribute": "def helper(x):\n helper.n = getattr(helper, 'n', 0) + x\n return helper.n",
    "class": "class A:\n n = 0\ndef helper(x):\n A.n += x\n return A.n",
    "library's draws": (
        "from scipy import stats\nnp.random.seed(0)\nrandom.seed(0)\n"
        "def helper(x): return stats.norm.rvs() + random.random()"
    ),
    "module": "import own_library\ndef helper(x):\n own_library.N += x\n return own_library.N",
}


@pytest.mark.parametrize("call", ["try", "op"])
@pytest.mark.parametrize("helper", STATEFUL)
def test_what_a_helper_keeps_is_put_back(load, tmp_path, helper, call):
    def solve():
        source = STATEFUL[helper] + CALLS[call][0].replace("pure", "ordered")
        return load(source, CALLS[call][1], "N = 0").solve

    crashes = Crashes(30, growth=0)
    for _ in range(2):
        with pytest.raises(Crash):
            crashes.once(solve(), checkpoint=tmp_path / "saved")
    assert max(crashes.saved[-1]["iterations"].values()) > 0
    assert df.run(solve(), checkpoint=tmp_path / "saved") == solve()()


def test_what_the_run_never_reaches_may_change(load, tmp_path):
    source = """
        import own_library
        STARTED, LOG, RNG = time.time(), logging.getLogger(__name__), np.random.default_rng()
        def unused(): return EDIT
        @df.op
        def step(x):  # EDIT
            LOG.debug("at %s", x)
            return own_library.rate(x) + 0 * RNG.random()
    """

    def version(text):
        library = f"def rate(x): return x\ndef other(): return {text}"
        return load(source.replace("EDIT", text), "total += step(i)", library).solve

    with pytest.raises(Crash):
        Crashes().once(version("1"), checkpoint=tmp_path / "saved")
    assert df.run(version("2"), checkpoint=tmp_path / "saved") == sum(range(60))


def test_a_generator_that_the_run_cannot_draw_from_is_not_wound_back(load, tmp_path):
    class Drawing(Crashes):
        def debug(self, **event):
            np.random.rand(), random.random()
            super().debug(**event)

        info = warning = debug

    solve = load("", "time.sleep(0)\ntotal += np.sin(i)").solve
    with pytest.raises(Crash):
        Drawing().once(solve, checkpoint=tmp_path / "saved")
    before = random.getstate(), str(np.random.get_state())
    assert df.run(solve, checkpoint=tmp_path / "saved") == solve()
    assert (random.getstate(), str(np.random.get_state())) == before


def test_what_an_op_only_adds_to_is_an_effect_and_the_resume_says_so(load, tmp_path):
    source = "CALLS = []\n@df.op\ndef step(x):\n CALLS.append(x)\n return x"
    first, crashes = load(source, "total += step(i)"), Crashes(60)
    first.CALLS.append("from an earlier call")
    with pytest.raises(Crash):
        crashes.once(first.solve, checkpoint=tmp_path / "saved")
    second, log = load(source, "total += step(i)"), Recorder()
    assert df.run(second.solve, checkpoint=tmp_path / "saved", log=log) == sum(range(60))
    assert second.CALLS[0] > 0
    (warning,) = named(log.events, "checkpoint.warning")
    assert "adds to the global CALLS" in warning["message"]


def test_an_edited_helper_goes_on_with_the_state_of_its_objects(load, tmp_path):
    source = """
        from sklearn.linear_model import SGDRegressor
        from tqdm import tqdm
        MODEL = SGDRegressor(random_state=0)
        def make(rng):
            @df.op(ordered=True)
            def step(x):
                EDIT
                return MODEL.partial_fit(np.eye(2), rng.random(2)).coef_[0]
            return step
        step = make(np.random.default_rng(0))
        range = lambda n, range=range: tqdm(range(n // 3))
    """
    old, new = (source.replace("EDIT", text) for text in ("pass", "str(x)"))
    crashes, log = Crashes(60, drains=True), Recorder()
    with pytest.raises(Crash):
        crashes.once(load(old, "total += step(i)").solve, checkpoint=tmp_path / "saved")
    options = {"checkpoint": tmp_path / "saved", "allow_changes": True, "log": log}
    result = df.run(load(new, "total += step(i)").solve, **options)
    assert_identical(result, load(new, "total += step(i)").solve())
    (resumed,) = named(log.events, "checkpoint.resumed")
    assert resumed["changed"] and resumed["iterations"]["solve"] > 0


PROGRAM = """
import argparse, dataclasses, enum, logging, pathlib, random, sys
import numpy as np, pandas as pd, dataflow as df
from scipy import stats
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from tqdm import tqdm

log, WORDS = logging.getLogger("program"), {"a", "b", "c"}

class Kind(enum.Flag):
    OLD = 1
    NEW = 2

@dataclasses.dataclass(frozen=True)
class Tag:
    name: str
    kind: Kind = Kind.OLD

class Trainer:
    def __init__(self, args):
        self.args, self.tags, self.log = args, {Tag(word) for word in WORDS}, log
        self.texts = ["red apple", "green pear", "red car"]
        vectorizer = CountVectorizer(stop_words=["car"]).fit(self.texts)
        self.model = make_pipeline(vectorizer, SGDClassifier())
        self.engine, self.table = stats.qmc.Sobol(1, seed=0), pd.DataFrame({"x": [0.0], "s": "a"})

    def step(self, noise):
        log.info("a step of %s", len(WORDS | {"d", "e"}))
        self.model[1].partial_fit(self.model[0].transform(self.texts), [0, 1, 0], classes=[0, 1])
        self.table.loc[0, "x"] += self.engine.random()[0, 0] + noise.rvs() + random.random()
        self.tags.add(Tag("new", Kind.OLD | Kind.NEW))

    @df.function
    def train(self):
        noise = stats.norm(self.args.mean)
        for k in tqdm(range(60)):
            self.step(noise)
            pause(k)
        return self.table.loc[0, "x"], self.model[1].coef_.tolist(), len(self.tags)

@df.op(ordered=True)
async def pause(k):
    if str(k) == sys.argv[2]:
        assert await runs[0].save()
        print("saved", flush=True)
        sys.stdin.read()

async def main():
    async with df.Session() as session:
        runs.append(session.start(trainer.train, checkpoint=sys.argv[1] or None))
        async for event in runs[0]:
            if event["event"].startswith("checkpoint.r"):
                print("resumed", flush=True)
        print(await runs[0])

np.random.seed(0), random.seed(0)
trainer, runs = Trainer(argparse.Namespace(mean=1.0, out=pathlib.Path("out"))), []
__import__("asyncio").run(main())
"""


def test_libraries_objects_resume_after_kill_9_under_another_hash_seed(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def launch(folder, stop):
        command = [sys.executable, "-W", "ignore", "program.py", folder, stop]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        env = os.environ | {"PYTHONHASHSEED": stop}
        return subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes)

    with launch("saved", "20") as process:
        assert "saved\n" in process.stdout
        process.send_signal(signal.SIGKILL)
    resumed, direct = (
        launch(folder, "99").communicate()[0].splitlines() for folder in ("saved", "")
    )
    assert resumed == ["resumed", *direct] and len(direct) == 1
