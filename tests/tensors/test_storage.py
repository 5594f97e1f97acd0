"""Every library's tensors in checkpoints and jobs."""

import numpy as np
import pytest
from crashing import Crash, Crashes, all_settings

import dataflow as df
from dataflow.storage import codec
from dataflow.values import tensors
from dataflow.values.handlers import Medium, take_apart
from dataflow.values.python_types import skip
from dataflow.worker import export


def outline(tensor):
    return type(tensor), tensors.library_for(tensor).outline(tensor)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "complex64", "bfloat16"])
def test_a_job_keeps_dtype_and_device(place, shape, dtype):
    if not hasattr(place.xp, dtype):
        pytest.skip(f"it has no {dtype}")
    plain = place.make(np.random.default_rng(0).normal(size=shape) * 9)
    kind = getattr(place.xp, dtype)
    tensor = plain.to(kind) if place.name == "torch" else place.xp.astype(plain, kind)
    given = [tensor, tensor.T if shape else tensor]
    for found, expected in zip(codec.loads(codec.dumps(given)), given, strict=True):
        assert outline(found) == outline(expected)
        assert place.read(found).tobytes() == place.read(expected).tobytes()


@df.function
def iterate(a, x, kind):
    rows = a * 1
    first = rows[0, :]
    for step in range(40):
        x = a @ x / 3 + first
        rows += step / 100
    return x, first, kind


def test_a_run_resumes_with_its_views(place, tmp_path):
    def arguments():
        return place.make([[1, 2], [0, 1]]), place.make([1, 1]), place.xp.float32

    crashes = Crashes()
    *found, kind = crashes.through(iterate, arguments, tmp_path, all_settings())
    assert len(crashes.saved) > 1 and kind == place.xp.float32
    for one, expected in zip(found, iterate(*arguments()), strict=False):
        assert outline(one) == outline(expected)
        assert place.read(one).tobytes() == place.read(expected).tobytes()


class Holder:
    def __init__(self, x):
        self.x = x


def test_a_given_tensor_is_put_back(place, tmp_path):
    @df.function
    def grow(holder):
        for step in range(40):
            holder.x += step
        return holder.x

    found = Crashes().through(grow, lambda: [Holder(place.make([0]))], tmp_path)
    assert place.read(found) == sum(range(40))


def test_another_tensor_is_another_input(place, tmp_path):
    a, x = place.make(np.eye(2)), place.make([1, 1])
    with pytest.raises(Crash):
        Crashes().once(iterate, a, x, None, checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="the argument a of iterate differs"):
        df.run(iterate, a * 2, x, None, checkpoint=tmp_path)


@pytest.mark.parametrize("count", [60, 200, 230])
def test_a_loop_over_a_tensor_resumes(place, count, tmp_path):
    @df.function
    def weigh(xs):
        total = 0.0
        for index, x in enumerate(xs):
            total += index * float(x)
        return total

    crashes = Crashes(growth=9)
    found = crashes.through(weigh, lambda: [place.make(np.arange(count))], tmp_path)
    assert crashes.saved and found == sum(x * x for x in range(count))


@pytest.mark.parametrize("taken", [0, 1, 100, 101, 200, 229])
def test_jaxs_iterators_are_saved_wherever_they_are(taken):
    jax = pytest.importorskip("jax")
    for items in (jax.numpy.arange(230), jax.random.split(jax.random.key(0), 230)):
        iterator = iter(items)
        skip(iterator, taken)
        handler, parts = take_apart(iterator, Medium.CHECKPOINT)
        rest = [*handler.build(*parts)]
        assert len(rest) == 230 - taken and rest[0] == next(iterator)


def test_a_result_is_exported_as_numpys_array(place, tmp_path):
    tensor = place.make([1, 2])
    if place.name in ("torch", "jax"):
        half = place.xp.bfloat16
        tensor = tensor.to(half).requires_grad_() if place.name == "torch" else tensor.astype(half)
    export.write(tensor, tmp_path / "result.npy")
    assert np.load(tmp_path / "result.npy").tolist() == [1, 2]
