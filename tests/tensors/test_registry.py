"""Calls each operation of tensors that the registry knows, and holds it to its entry."""

import importlib
import inspect
import itertools
import operator
import re
import warnings

import numpy as np
import pytest

import dataflow as df
from dataflow.analysis.tensor_use import widened
from dataflow.ops.base import Call, Slot
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import known, table, tensor_registry
from dataflow.ops.library.registry import DEFINITIONS
from dataflow.values import tensors
from dataflow.values.arrays import memory_groups
from dataflow.values.digest import fingerprint
from dataflow.values.handlers import ValueCategory

DATA = {
    "vector": [3.0, 1.0, 2.0],
    "matrix": [[4.0, 1, 0], [1, 3, 1], [0, 1, 2]],
    "single": [[2.0]],
    "no axes": 0.5,
    "integers": [2, 0, 1],
    "mask": [True, False, True],
    "image": [[[[1.0, 2], [3, 4]]]],
}
OTHERS = {"zero": 0, "one": 1, "half": 0.5, "shape": (3,), "nothing": (), "none": None, "no": False}


def makers(xp):
    def make(name):
        return xp.asarray(np.array(DATA[name])) if name in DATA else OTHERS[name]

    rows = [(name,) * count for name in DATA for count in (1, 2, 3)]
    rows += itertools.product(DATA, OTHERS)
    rows += itertools.product(["vector", "matrix"], DATA)
    rows += itertools.product(["vector", "matrix"], ["zero", "half", "mask"], OTHERS)
    rows += [(name,) for name in OTHERS]
    for row in rows:
        yield lambda row=row: [*map(make, row)]
    yield lambda: [[make("vector")]]


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [x for item in value for x in tensors_in(item)]
    return [value] if tensors.is_tensor(value) or isinstance(value, np.ndarray) else []


def faults_of(kernels, make, drawn):
    """The analysis takes a call to do what any of its kernels does. `None` if it raises."""
    args, state = make(), drawn()
    before = [*map(fingerprint, args)]
    try:
        result = kernels[0].function(*args)
    except Exception:
        return None
    calls = [widened(Call(x, tuple(map(Slot, range(len(args)))))) for x in kernels]
    faults = ["it draws"] * (drawn() != state and all(x.pure for x in kernels))
    for index, arg in enumerate(args):
        if fingerprint(arg) != before[index] and not any(index in x.written for x in calls):
            faults.append(f"it changes argument {index}")
        pairs = itertools.product(tensors_in(result), tensors_in(arg))
        is_shared = any(len(memory_groups(pair)) == 1 for pair in pairs)
        if is_shared and not any(index in x.viewed for x in calls):
            faults.append(f"its result shares memory with argument {index}")
    if all(x.result is ResultKind.IMMUTABLE for x in kernels) and tensors_in(result):
        faults.append("its result is mutable")
    return faults


def functions(package):
    """By name, those of the registry's that this library has."""
    for module in (x for x in tensor_registry.FUNCTIONS if tensors.package_of(x) == package):
        root, *path = module.removeprefix("array_api_compat.").split(".")
        root = importlib.import_module(module.partition(root)[0] + root)
        home = operator.attrgetter(".".join(path))(root) if path else root
        names = (name for name in tensor_registry.FUNCTIONS[module] if hasattr(home, name))
        yield from ((f"{module}.{name}", getattr(home, name)) for name in names)


def operations(package, sample):
    """By name, the kernels of all that a tensor of this library may meet."""
    yield from ((name, [known.known_kernel(function)]) for name, function in functions(package))
    of_numpy = (x.removeprefix("method.") for x in DEFINITIONS if x.startswith("method."))
    for name in {*of_numpy, *tensor_registry.METHODS[ValueCategory.ARRAY]}:
        if callable(getattr(type(sample), name, None)):
            parts = {ValueCategory.ARRAY}
            yield (
                name,
                known.method_kernels(name, parts) + tensor_registry.method_kernels(name, parts),
            )
    yield from ((kernel.name, [kernel]) for kernel in table.OPERATORS.values())


def check(kernels, xp, drawn):
    is_method = kernels[0].method or kernels[0].module in ("operator", "builtins")
    suited = (make for make in makers(xp) if not is_method or tensors.is_tensor(make()[0]))
    with warnings.catch_warnings(action="ignore"):
        outcomes = [faults_of(kernels, make, drawn) for make in suited]
    return any(x is not None for x in outcomes), {fault for x in outcomes for fault in x or ()}


@pytest.mark.parametrize(("package", "least"), [("array_api_strict", 120), ("torch", 500)])
def test_an_operation_does_only_what_its_entry_says(package, least):
    xp = pytest.importorskip(package)
    drawn = (lambda: xp.get_rng_state().numpy().tobytes()) if package == "torch" else str
    found = {name: check(x, xp, drawn) for name, x in operations(package, xp.ones(1))}
    assert {name: faults for name, (_, faults) in found.items() if faults} == {}
    assert sum(worked for worked, _ in found.values()) > least


@pytest.mark.parametrize("package", tensors.LIBRARIES)
def test_each_function_is_known_whatever_it_calls_itself(package):
    pytest.importorskip(package)
    own = {k: x for k, x in functions(package) if x is not vars(np).get(k.rpartition(".")[2])}
    kernels = {name: known.known_kernel(function) for name, function in own.items()}
    assert len(kernels) > 100
    assert [name for name, kernel in kernels.items() if kernel is None] == []


def test_all_of_the_standard_is_known():
    xp = pytest.importorskip("array_api_strict")
    own = (getattr(home, name) for home in (xp, xp.linalg, xp.fft) for name in home.__all__)
    listed = [x for x in own if inspect.isfunction(x) and not re.search("^_|array_api", x.__name__)]
    assert len(listed) > 150
    assert [x.__name__ for x in listed if not known.known_kernel(x)] == []


def test_a_wrong_entry_is_found():
    xp = pytest.importorskip("array_api_strict")
    kernel = table.Kernel("made.up", lambda x: xp.reshape(x, (-1,)))
    assert check([kernel], xp, str)[1] == {"its result shares memory with argument 0"}


def test_jaxs_functions_and_updates_are_known():
    jax = pytest.importorskip("jax")

    def walk(key, x):
        for step in range(3):
            key, own = jax.random.split(key)
            x = jax.nn.softmax(x).at[step].add(jax.random.normal(own)) / jax.numpy.linalg.norm(x)
        return x

    def both(key, x):
        return walk(key, x), walk(key, -x)

    args = jax.random.key(0), jax.numpy.ones(3)
    assert df.find_parallelizable_frames(df.trace(both, *args)) == [{"walk", "walk_2"}]
    assert np.array_equal(df.run(both, *args), both(*args))


@pytest.mark.parametrize("sharing", ["none", "a generator", "the global generator"])
def test_loops_overlap_unless_they_draw_from_one_generator(sharing, fuse):
    torch = pytest.importorskip("torch")

    def walk(generator):
        x = torch.zeros(3, dtype=torch.float64)
        for _ in range(50):
            x.mul_(0.9).add_(torch.randn(3, generator=generator))
            x += torch.ones_like(x).uniform_(generator=generator).clamp_(0.2)
        return x

    def both(first, second):
        return torch.stack([walk(first), walk(second)])

    def arguments():
        torch.manual_seed(0)
        first, second = (torch.Generator().manual_seed(seed) for seed in (1, 2))
        return {"none": (first, second), "a generator": (first, first)}.get(sharing, (None, None))

    overlap = df.find_parallelizable_frames(df.trace(both, *arguments()))
    assert overlap == [{"walk", "walk_2"}] * (sharing == "none")
    assert torch.equal(df.run(both, *arguments(), fuse=fuse), both(*arguments()))
