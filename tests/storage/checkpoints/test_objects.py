"""Objects count by their state: it is saved and put back, compared, or else refused."""

import argparse
import collections
import contextvars
import dataclasses
import datetime
import enum
import functools
import hashlib
import io
import itertools
import logging
import operator
import os
import queue
import random
import re
import sys
import threading
import types
import warnings
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import structlog
from crashing import Crash, Crashes
from scipy import interpolate, optimize, spatial, stats
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu
from scipy.stats import sampling
from sklearn import cluster, ensemble, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline
from support import assert_identical, named
from tqdm import tqdm, trange
from tqdm.auto import tqdm as auto_tqdm

import dataflow as df
from dataflow.storage.checkpoints import checkpointer

X = np.random.default_rng(0).normal(size=(24, 3))
Y = X @ [1.0, -2.0, 0.5]
LABELS = (Y > 0).astype(int)


@pytest.fixture
def crashes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with warnings.catch_warnings(action="ignore"):
        yield Crashes(growth=6)


def new_process():
    checkpointer._left_changed.clear()
    np.random.seed(1)
    random.seed(2)


def resumes(crashes, folder, function, make=tuple, **options):
    """Checks that a run which dies again and again gives the direct call's result."""

    def arguments():
        new_process()
        return make()

    result = crashes.through(function, arguments, folder, **options)
    assert_identical(result, function(*arguments()))
    assert named(crashes.events, "checkpoint.resumed")
    # On a busy machine, a library's loop may last long enough to be observed.
    warnings = named(crashes.events, "checkpoint.warning")
    assert not [x["message"] for x in warnings if "as it is no frame" not in x["message"]]


class Particle:
    __slots__ = ("position", "spare", "twin")

    def __init__(self, position):
        self.position = position


class Node:
    """It is hashed by an attribute, and is in its neighbours' sets."""

    def __init__(self, name):
        self.name, self.neighbours, self.visits = name, set(), 0

    def __hash__(self):
        return hash(self.name)


class Memory(dict):
    def note(self, key):
        self[key % 3] = self.get(key % 3, 0) + key
        self.last = key
        return sum(self.values())


class Dice(random.Random):
    def roll(self):
        return self.randint(1, 6)


class Bell:
    def pdf(self, x):
        return np.exp(-x * x / 2)


def ring():
    nodes = [Node(name) for name in "abcd"]
    for index, node in enumerate(nodes):
        node.neighbours |= {nodes[index - 1], nodes[index - 2]}
    return nodes[0]


def visit(node, k):
    node = min(node.neighbours, key=lambda x: (x.visits, x.name))
    node.visits += k
    return sum(x.visits for x in node.neighbours) + node.visits


def twins():
    first, second = Particle(np.zeros(2)), Particle(1.0)
    first.twin, second.twin, first.spare = second, first, 0
    return first


def move(particle, k):
    particle.twin.twin.position += particle.twin.position
    particle.twin.position += k
    if k == 0:
        del particle.spare
    return particle.position.sum() + hasattr(particle, "spare")


def chain(length):
    link = types.SimpleNamespace(value=0, rest=None)
    link.end = link
    for _ in range(length):
        link = types.SimpleNamespace(rest=link)
    return link


def at_the_end(link, k):
    while link.rest:
        link = link.rest
    link.end.value += k
    return link.value


def seeded(distribution, generator):
    distribution.random_state = generator
    return distribution


def grow(model, k):
    model.set_params(n_estimators=k + 1)
    return model.fit(X, Y).predict(X[:2])


def learn(model, k):
    return model.partial_fit(X, Y).predict(X[:2])


def learn_in_pipeline(pipeline, k):
    pipeline[-1].partial_fit(pipeline[0].partial_fit(X + k).transform(X), LABELS, classes=[0, 1])
    return pipeline.decision_function(X[:2])


def table():
    columns = {
        "x": np.arange(4.0),
        "name": list("abca"),
        "kind": pd.Categorical(list("uvuv")),
        "count": pd.array([1, None, 3, 4], "Int64"),
        "when": pd.date_range("2020-01-01", periods=4, tz="Europe/Paris"),
    }
    return pd.DataFrame(columns, index=pd.date_range("2021-01-01", periods=4))


def edit_table(frame, k):
    frame.iloc[k % 4, 0] += k
    frame[f"new {k % 3}"] = frame["x"] * 2
    return frame.to_csv(), str(frame.dtypes), frame.index.freqstr


def edit_series(series, k):
    series[f"key {k % 5}"] = series.sum() + k
    return series.to_json()


def call(function, k):
    return function(k)


def counter():
    total = 0

    def add(k):
        nonlocal total
        total += k
        return total

    return add


def scale(matrix, k):
    matrix.data *= 1.5
    matrix[k % 3, 0] = k + 1
    return matrix.toarray()


def rvs(distribution, k):
    return distribution.rvs()


def draw(engine, k):
    return engine.random(2)


STATEFUL = {
    "slots": (twins, move),
    "cycle": (ring, visit),
    "long chain": (lambda: chain(300), at_the_end),
    "many objects": (
        lambda: [twins() for _ in range(20)] * 60,
        lambda many, k: move(many[-1], k) + many[19].position[0],
    ),
    "dict subclass": (Memory, Memory.note),
    "namespace": (
        lambda: argparse.Namespace(seen=[]),
        lambda x, k: x.seen.append(datetime.date(2020, 1, 1 + k)) or str(x),
    ),
    "Random": (lambda: random.Random(0), lambda x, k: x.gauss()),
    "Random subclass": (lambda: Dice(0), lambda x, k: x.roll() + x.gauss()),
    "bound method": (lambda: np.random.default_rng(0).normal, call),
    "partial": (lambda: functools.partial(Memory.note, Memory()), call),
    "closure": (counter, call),
    "StringIO": (io.StringIO, lambda x, k: x.write(str(k)) and x.getvalue()),
    "sparse": (lambda: scipy.sparse.csr_array(np.eye(3)), scale),
    "graph": (networkx.Graph, lambda g, k: g.add_edge(k, k // 2) or dict(g.degree)),
    "distribution": (lambda: seeded(stats.gamma(2), np.random.default_rng(0)), rvs),
    "distribution, global generator": (lambda: stats.poisson(3), rvs),
    "multivariate": (lambda: stats.multivariate_normal([0, 1], seed=3), rvs),
    "random variable": (lambda: stats.Normal(mu=1, sigma=2), lambda x, k: x.moment(k % 3)),
    "Halton": (lambda: stats.qmc.Halton(2, seed=0), draw),
    "Sobol": (lambda: stats.qmc.Sobol(2, seed=0), draw),
    "LatinHypercube": (lambda: stats.qmc.LatinHypercube(2, seed=0), draw),
    "normal QMC": (lambda: stats.qmc.MultivariateNormalQMC([0, 1], seed=0), draw),
    "SGD": (lambda: linear_model.SGDRegressor(random_state=0), learn),
    "SGD, global generator": (lambda: linear_model.SGDRegressor(average=True), learn),
    "MLP": (lambda: neural_network.MLPRegressor(hidden_layer_sizes=4, random_state=0), learn),
    "k-means": (lambda: cluster.MiniBatchKMeans(2, random_state=0), learn),
    "forest": (lambda: ensemble.RandomForestRegressor(warm_start=True, random_state=0), grow),
    "boosting": (lambda: ensemble.GradientBoostingRegressor(warm_start=True, subsample=0.5), grow),
    "histograms": (
        lambda: ensemble.HistGradientBoostingRegressor(warm_start=True, min_samples_leaf=2),
        lambda model, k: model.set_params(max_iter=k + 1).fit(X, Y).predict(X[:2]),
    ),
    "neighbours": (
        lambda: neighbors.KNeighborsRegressor(algorithm="kd_tree").fit(X, Y),
        lambda model, k: (model.predict(X[:1]), model._tree.get_n_calls()),
    ),
    "selection": (
        lambda: make_pipeline(SelectKBest(k=2), svm.SVC()).fit(X, LABELS),
        lambda model, k: (model.decision_function(X[:2]), model.fit(X + k, LABELS))[0],
    ),
    "pipeline": (
        lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.SGDClassifier()),
        learn_in_pipeline,
    ),
    "frame": (table, edit_table),
    "series": (lambda: pd.Series({"a": 1.0}, name="s"), edit_series),
    "bar": (lambda: tqdm(total=99, file=sys.stderr), lambda x, k: (x.update(k), x.n)[1]),
}
ONLY_GIVEN = {
    "queue": (queue.Queue, lambda x, k: x.put(k) or sum(x.queue)),
    "sampler": (lambda: sampling.NumericalInversePolynomial(Bell(), random_state=1), rvs),
    "histogram": (lambda: seeded(stats.rv_histogram(np.histogram(Y)), 4), rvs),
}


def steps_on(step):
    apply = df.op(ordered=True)(lambda value, k: step(value, k))

    @df.function
    def run(value):
        results = []
        for k in range(9):
            results.append(apply(value, k))
        return results

    return run


@pytest.mark.parametrize("name", STATEFUL | ONLY_GIVEN)
def test_an_argument_gets_its_state_back(name, crashes, tmp_path):
    make, step = (STATEFUL | ONLY_GIVEN)[name]
    resumes(crashes, tmp_path, steps_on(step), lambda: [make()])


@pytest.mark.parametrize("name", STATEFUL)
def test_an_object_that_the_run_makes_is_saved(name, crashes, tmp_path):
    make, step = STATEFUL[name]
    run, made = steps_on(step), df.op(ordered=True)(lambda: make())
    resumes(crashes, tmp_path, df.function(lambda: run(made())))


@pytest.mark.parametrize("name", ["cycle", "Random", "Sobol", "MLP", "forest", "frame"])
def test_the_very_same_object_may_be_given_again(name, tmp_path):
    make, step = STATEFUL[name]
    run, value, log = steps_on(step), make(), Crashes()

    @df.function
    def fails_late(value):
        results = run(value)
        if os.path.exists(tmp_path / "fail"):
            raise LookupError
        return results

    (tmp_path / "fail").touch()
    log.growth = 1
    # A frame's first contents are not kept, so a checkpoint must have seen it changed.
    while not log.saved or (name == "frame" and value.equals(make())):
        with pytest.raises(Crash):
            log.once(fails_late, value, checkpoint=tmp_path)
    with pytest.raises(LookupError):
        df.run(fails_late, value, checkpoint=tmp_path)
    (tmp_path / "fail").unlink()
    assert_identical(df.run(fails_late, value, checkpoint=tmp_path), run(make()))


def test_the_very_same_object_is_refused_once_the_caller_has_changed_it(crashes, tmp_path):
    run, model = steps_on(learn), linear_model.SGDRegressor(random_state=0)
    while not hasattr(model, "t_"):
        with pytest.raises(Crash):
            crashes.once(run, model, checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="the argument value of run differs"):
        df.run(run, model.set_params(alpha=0.5), checkpoint=tmp_path)


@df.function
def writes_late(array):
    for k in range(50):
        k += 1
    array["x"].values += 1
    raise LookupError


def test_a_large_array_that_changed_only_after_the_checkpoint_is_refused(crashes, tmp_path):
    holder = {"x": types.SimpleNamespace(values=np.zeros(10_000))}
    with pytest.raises(Crash):
        crashes.once(writes_late, holder, checkpoint=tmp_path)
    with pytest.raises(LookupError):
        df.run(writes_late, holder, checkpoint=tmp_path)
    with pytest.raises(
        df.CheckpointError, match=r"first changed the argument array \(at .x.values"
    ):
        df.run(writes_late, holder, checkpoint=tmp_path)


# Loops over progress bars, and other things that a loop holds.


@pytest.mark.parametrize(
    "bar",
    [
        lambda n: tqdm(range(n), desc="steps", postfix={"loss": 1}),
        lambda n: trange(n, file=io.StringIO()),
        lambda n: auto_tqdm([*range(n)]),
        lambda n: tqdm(range(n), disable=True),
        lambda n: tqdm(zip(range(n), range(n), strict=True)),
        lambda n: enumerate(tqdm(range(n))),
    ],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_a_loop_over_a_progress_bar_resumes(bar, is_given, crashes, tmp_path, fuse):
    @df.function
    def over(items):
        seen = []
        for item in items:
            seen.append(item)
        return seen

    @df.function
    def with_bar(items):
        return over(tqdm(items) if is_given else bar(30))

    if is_given and isinstance(bar(30), tqdm) and isinstance(bar(30).iterable, range | list):
        resumes(crashes, tmp_path, over, lambda: [bar(30)], fuse=fuse)
    else:
        resumes(crashes, tmp_path, with_bar, lambda: [range(30)], fuse=fuse)


@df.function
def counts_along(n):
    bar = tqdm(range(n))
    for k in bar:
        bar.set_postfix(k=k)
    return bar.n, len([*bar])


def test_a_resumed_bar_ends_at_its_total(crashes, tmp_path):
    resumes(crashes, tmp_path, counts_along, lambda: [40])


class Annealer:
    def __init__(self, seed):
        self.rng, self.best = random.Random(seed), types.SimpleNamespace(value=0.0)

    def run(self, steps):
        for _ in range(steps):
            self.best.value = max(self.best.value * 0.9, self.rng.random())
        return self


@df.function
def everyday_script(frame):
    import math

    model = make_pipeline(preprocessing.StandardScaler(), linear_model.SGDRegressor())
    model.fit(X, Y)
    log, notes, noise = logging.getLogger("script"), [], stats.t(3)
    note, column = notes.append, frame["x"].copy()
    for k in trange(6, desc="epochs"):
        model[-1].partial_fit(X, Y + noise.rvs())
        frame.loc[frame.index[k % 4], "x"] += math.sqrt(k)
        column.iloc[0] += Annealer(k).run(3).best.value
        note(frame["x"].sum() + column.sum())
        log.debug("at %s", k)
    return notes, model.predict(X[:2]), frame.to_csv()


def test_a_script_of_everyday_objects_resumes_at_any_statement(crashes, tmp_path, fuse):
    crashes.growth = 0.2
    resumes(crashes, tmp_path, everyday_script, lambda: [table()], fuse=fuse)


@df.function
def works_off(items):
    total = 0
    for item in items:
        total += item
        if item < 40:
            items.append(item + 1)
    return total


def test_a_loop_goes_on_in_a_given_list_that_it_has_extended(crashes, tmp_path, fuse):
    resumes(crashes, tmp_path, works_off, lambda: [[0]], fuse=fuse)


@df.function
def writes_through_views(holder):
    inner, data, bits = holder.array[1:], holder.matrix.data, holder.rng.bit_generator
    for k in range(40):
        inner += k
        data += holder.rng.random() + bits.random_raw() % 2
    return holder.array, holder.matrix.toarray()


@pytest.mark.parametrize("cut", [slice(None), slice(None, None, 2), slice(7, 1, -2)])
def test_what_a_loop_took_from_an_object_stays_part_of_it(cut, crashes, tmp_path):
    def make():
        matrix, rng = scipy.sparse.csr_array(np.eye(2)), np.random.default_rng(0)
        return [argparse.Namespace(array=np.zeros(8)[cut], matrix=matrix, rng=rng)]

    resumes(crashes, tmp_path, writes_through_views, make)


@df.function
def fills(out):
    for k in range(len(out)):
        out[k] += k
    return out.sum()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: np.asarray(x)[1:]])
def test_a_memory_map_that_the_run_opens_for_writing_is_refused(view, crashes, tmp_path):
    opened = df.op(lambda: view(np.memmap(tmp_path / "data", float, "w+", shape=40)))
    with pytest.raises(df.CheckpointError, match=r"memory map.*copy_arguments=False") as caught:
        crashes.through(df.function(lambda: fills(opened())), tuple, tmp_path / "saved")
    assert caught.value.cause == "unsavable"


def test_a_memory_map_that_the_run_only_reads_is_saved(crashes, tmp_path):
    np.save(path := str(tmp_path / "data.npy"), np.arange(40.0))

    @df.function
    def total():
        data, result = np.load(path, mmap_mode="r"), 0.0
        for k in range(40):
            result += data[k]
        return result

    resumes(crashes, tmp_path / "saved", total)


def test_a_memory_map_that_the_run_is_given_stays_attached(crashes, tmp_path):
    def make():
        return [argparse.Namespace(out=np.memmap(tmp_path / "data", float, "w+", shape=40))]

    @df.function
    def fills_the_end(holder):
        end = holder.out[1:]
        total = fills(end)
        end.flush()
        return total

    assert crashes.through(fills_the_end, make, tmp_path / "saved") == sum(range(39))
    assert crashes.saved and np.fromfile(tmp_path / "data").tolist() == [0, *range(39)]


# Comparing.


@df.function
def counts(unused):
    total = 0
    for k in range(60):
        total += k
    return total


@dataclasses.dataclass
class Settings:
    rate: float
    options: dict = dataclasses.field(default_factory=dict)


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


Point = collections.namedtuple("Point", "x y")


def scaled(k):
    return lambda x: k * x


def with_default(k):
    return lambda x, *, by=k: by * x


def with_class_attribute(k):
    return type("Model", (), {"rate": k})()


def nested(k, depth=40):
    return argparse.Namespace(inner=nested(k, depth - 1)) if depth else k


DIFFERENT = {
    "Namespace": lambda k: argparse.Namespace(rate=k),
    "deep": nested,
    "late in a long list": lambda k: [*range(1500), Settings(k)],
    "set of objects": lambda k: {Node("a"), Node(f"b{k}"), "c", 3},
    "aliases": lambda k: [[]] * 2 if k == 1 else [[], []],
    "order of a dict": lambda k: dict.fromkeys("ab" if k == 1 else "ba"),
    "type of a number": lambda k: Settings(1 if k == 1 else 1.0),
    "named tuple": lambda k: Point(0, [k]),
    "enum": lambda k: {Mode(k): 0},
    "class attribute": with_class_attribute,
    "closure": scaled,
    "default": with_default,
    "partial": lambda k: functools.partial(np.clip, a_min=k),
    "cached function": lambda k: functools.cache(scaled(k)),
    "generic function": lambda k: functools.singledispatch(scaled(k)),
    "vectorized": lambda k: np.vectorize(scaled(k)),
    "ufunc of a function": lambda k: np.frompyfunc(scaled(k), 1, 1),
    "op": lambda k: [df.op(scaled(k))],
    "library function": lambda k: [np.sin if k == 1 else np.cos],
    "builtin method": lambda k: [[k].count],
    "itemgetter": operator.itemgetter,
    "pattern": lambda k: re.compile("a" * 300 + str(k)),
    "date": lambda k: datetime.datetime(2020, 1, k),
    "path": lambda k: Settings(Path(str(k))),
    "mapping proxy": lambda k: types.MappingProxyType({"a": k}),
    "context variable": lambda k: contextvars.ContextVar("rate", default=k),
    "exception": ValueError,
    "masked": lambda k: np.ma.masked_equal([1, 2], k),
    "records": lambda k: np.array([(1, k)], "i1,f8"),
    "polynomial": lambda k: np.polynomial.Polynomial([0, k]),
    "matrix operator": lambda k: aslinearoperator(k * np.eye(2)),
    "function operator": lambda k: 2 * LinearOperator((2, 2), scaled(k), dtype=float),
    "factors": lambda k: splu(scipy.sparse.csc_array(k * np.eye(2))),
    "distribution": stats.norm,
    "another distribution": lambda k: stats.norm() if k == 1 else stats.cauchy(),
    "sampler": lambda k: sampling.DiscreteAliasUrn([1, k], random_state=0),
    "spline": lambda k: interpolate.CubicSpline([0, 1, 2], [0, k, 0]),
    "tree": lambda k: spatial.KDTree(X * k),
    "rotation": lambda k: spatial.transform.Rotation.from_euler("x", k),
    "result": lambda k: optimize.OptimizeResult(x=k),
    "estimator": lambda k: linear_model.Ridge(alpha=k),
    "fitted": lambda k: ensemble.ExtraTreesRegressor(2, random_state=0).fit(X, Y * k),
    "vectorizer": lambda k: CountVectorizer(stop_words=["it"]).fit([f"it is {k}{k}"]),
    "columns": lambda k: pd.DataFrame([[1, 2]], columns=list("ab" if k == 1 else "ba")),
    "index": lambda k: pd.Series([1], index=[k]),
    "levels": lambda k: pd.Series([1], pd.MultiIndex.from_tuples([("a", k)])),
    "strings": lambda k: table().assign(name=str(k)),
    "groups": lambda k: table().groupby("name" if k == 1 else "kind"),
    "bar": lambda k: tqdm(range(k)),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_another_state_is_refused_and_an_equal_one_resumes(name, crashes, tmp_path):
    make = DIFFERENT[name]
    with pytest.raises(Crash):
        crashes.once(counts, [make(1)], checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="differs") as caught:
        df.run(counts, [make(2)], checkpoint=tmp_path)
    assert caught.value.cause == "mismatch"
    assert crashes.through(counts, lambda: [[make(1)]], tmp_path) == sum(range(60))


def used(make, use):
    def made(k):
        value = make()
        if k == 2:
            use(value)
        return value

    return made


ALIKE = {
    "logger": lambda k: [logging.getLogger(f"logger {k}"), structlog.get_logger(k=k)],
    "lock": lambda k: Settings(threading.Lock(), {"stop": threading.Event()}),
    "stream": lambda k: Settings(sys.stdout if k == 1 else sys.stderr),
    "order of attributes": lambda k: argparse.Namespace(**dict.fromkeys("ab" if k == 1 else "ba")),
    "cached function": used(lambda: functools.cache(scaled(1)), lambda f: f(3)),
    "sparse": used(lambda: scipy.sparse.csr_array(([1], [0], [0, 1])), lambda x: x.max()),
    "operator": used(lambda: aslinearoperator(np.eye(2)), lambda x: x.rmatvec(np.ones(2))),
    "distribution": used(lambda: stats.vonmises(1), lambda x: (x.rvs(), x.ppf(0.3), x.entropy())),
    "frame": used(table, lambda x: (x.loc[x.index[1]], x.index.is_unique, x["x"].sum())),
    "path": used(lambda: Path("a/b"), lambda x: (str(x), hash(x))),
    "graph": used(lambda: networkx.path_graph(3), lambda x: (x.edges, x.degree, x.adj, x.nodes)),
}


@pytest.mark.parametrize("name", ALIKE)
def test_caches_and_the_outside_world_do_not_count(name, crashes, tmp_path):
    with pytest.raises(Crash):
        crashes.once(counts, [ALIKE[name](1)], checkpoint=tmp_path)
    assert crashes.through(counts, lambda: [[ALIKE[name](2)]], tmp_path) == sum(range(60))


class Signer:
    def __init__(self, key):
        self.key, self.hasher = key, hashlib.sha256(key)


def test_what_cannot_be_read_is_named_until_a_class_around_it_is_registered(crashes, tmp_path):
    words = r"the argument unused \(at \.rate\.hasher\) is or holds a HASH.*df\.register_type"
    with pytest.raises(df.CheckpointError, match=words) as caught:
        crashes.once(counts, Settings(Signer(b"a")), checkpoint=tmp_path)
    assert caught.value.cause == "unsavable"
    df.register_type(Signer, save=lambda x: x.key, restore=Signer)
    with pytest.raises(Crash):
        crashes.once(counts, Settings(Signer(b"a")), checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="differs"):
        df.run(counts, Settings(Signer(b"b")), checkpoint=tmp_path)
    assert df.run(counts, Settings(Signer(b"a")), checkpoint=tmp_path) == sum(range(60))


@pytest.mark.parametrize("read", [next, lambda file: file.readline()])
def test_a_file_that_the_run_reads_is_refused(read, crashes, tmp_path):
    (tmp_path / "lines").write_text("line\n" * 99)
    with open(tmp_path / "lines") as file, pytest.raises(df.CheckpointError, match="TextIOWrapper"):
        file.readline()
        crashes.through(steps_on(lambda x, k: read(x)), lambda: [file], tmp_path)


def writes_under_a_frame(n):
    array, total = np.zeros((2, 2)), 0
    frame = pd.DataFrame(array, copy=False)
    for _ in range(n):
        array += 1
        total += frame[0].sum()
    return total


def views_a_frame(frame, n):
    view, total = frame.to_numpy(), 0
    for k in range(n):
        if k > n // 2:
            frame.iloc[0, 0] += 1
        total += view.sum()
    return total


def writes_into_a_borrowed_column(frame, n):
    column = frame[0]
    for k in range(n):
        if k > n // 2:
            column.iloc[0] += 1
    return column.sum(), frame.to_csv()


def test_a_data_frame_shares_with_arrays_and_columns_as_it_did(crashes, tmp_path):
    def arguments():
        return pd.DataFrame(np.zeros((2, 2))), 20

    resumes(crashes, tmp_path, df.function(writes_under_a_frame), lambda: [20])
    for function in map(df.function, [views_a_frame, writes_into_a_borrowed_column]):
        resumes(Crashes(), tmp_path, function, arguments)
        resumes(Crashes(), tmp_path, df.function(lambda run=function: run(*arguments())))


def test_an_archive_that_is_read_counts_by_its_contents(crashes, tmp_path):
    @df.function
    def adds_up(archive):
        return counts(archive["x"]) + archive["x"].sum()

    np.savez(tmp_path / "data.npz", x=np.ones(3))
    with np.load(tmp_path / "data.npz") as archive:
        resumes(crashes, tmp_path / "saved", adds_up, lambda: [archive])
        with pytest.raises(Crash):
            Crashes().once(adds_up, archive, checkpoint=tmp_path / "saved")
    np.savez(tmp_path / "data.npz", x=np.zeros(3))
    with np.load(tmp_path / "data.npz") as archive, pytest.raises(df.CheckpointError):
        df.run(adds_up, archive, checkpoint=tmp_path / "saved")


def calling(op):
    @df.function
    def run():
        total = 0
        for k in range(30):
            total += op(k)
        return total

    return run


def test_what_only_an_op_uses_and_cannot_be_saved_stops_the_resume_alone(tmp_path):
    numbers, log = itertools.count(), Crashes()
    run = calling(df.op(lambda k: next(numbers) * 0 + k))
    while not named(log.events, "checkpoint.warning"):
        with pytest.raises(Crash):
            log.once(run, checkpoint=tmp_path)
    assert "not whole" in named(log.events, "checkpoint.warning")[0]["message"]
    new_process()
    numbers = itertools.count()
    with pytest.raises(df.CheckpointError, match=r"numbers.*allow_changes") as caught:
        df.run(run, checkpoint=tmp_path)
    assert caught.value.cause == "unsavable"
    assert df.run(run, checkpoint=tmp_path, allow_changes=True) == 435


def test_an_ops_cache_and_jitter_stop_nothing(crashes, tmp_path):
    factors, jitter = {}, random.Random()

    @df.op(pure=True)
    def solve(k):
        factors.setdefault(k % 2, splu(scipy.sparse.eye(1, format="csc")))
        return factors[k % 2].solve(np.ones(1))[0] + 0 * jitter.random()

    def anew():
        factors.clear()
        jitter.seed()
        return ()

    resumes(crashes, tmp_path, calling(solve), anew)


def test_a_cache_of_draws_that_a_resume_lacks_gets_a_warning(crashes, tmp_path):
    rng = np.random.default_rng()
    draw = functools.cache(lambda k: rng.random())
    crashes.through(calling(df.op(lambda k: draw(k))), lambda: new_process() or (), tmp_path)
    warnings = named(crashes.events, "checkpoint.warning")
    assert any("The cache of the variable draw is not saved" in x["message"] for x in warnings)


@pytest.mark.parametrize("slots", [True, False])
def test_another_default_of_a_field_is_refused(slots, tmp_path):
    def program(default):
        @dataclasses.dataclass(slots=slots)
        class Rates:
            rate: float = default

        return calling(df.op(lambda k: Rates().rate))

    with pytest.raises(Crash):
        Crashes().once(program(1.0), checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match=r"the class .*Rates"):
        df.run(program(2.0), checkpoint=tmp_path)
    assert df.run(program(1.0), checkpoint=tmp_path) == 30
