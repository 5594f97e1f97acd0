"""What of CuPy works with no GPU: its functions are known, and its arrays have a layout."""

import numpy as np
import pytest

import dataflow as df
from dataflow.analysis.predicates import predicate_of
from dataflow.ops.base import Call, Slot
from dataflow.ops.library import known
from dataflow.values import tensors
from dataflow.values.arrays import memory_groups

cupy = pytest.importorskip("cupy")


def unreadable(*shape):
    """An array on memory that only pretends to be a device's."""
    host = np.zeros(shape, np.float32)
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device_id=0)
    return cupy.ndarray(shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))


def relax(x):
    while cupy.max(cupy.abs(x)) > 1e-3 and cupy.isfinite(x).all():
        x = cupy.tanh(x) * 0.5
        cupy.multiply(x, 0.5, x)
    return x


def test_independent_loops_overlap():
    def both(a, b):
        return relax(a), relax(b)

    graph = df.trace(both, unreadable(4), unreadable(4))
    assert df.find_parallelizable_frames(graph) == [{"relax", "relax_2"}]


def test_views_are_found_to_share_memory():
    whole = unreadable(4)
    assert len(memory_groups([whole, unreadable(4)])) == 2
    assert len(memory_groups([whole[:3], whole[2:]])) == 1


def test_a_ufuncs_output_may_be_given_by_position():
    assert Call(known.known_kernel(cupy.add), (Slot(0), Slot(1), Slot(2))).written == (2,)


def test_its_tests_are_measured():
    measures = [predicate_of(x).measure for x in (cupy.isnan, cupy.allclose, cupy.greater)]
    assert measures == ["finite", "close", ">"]


@pytest.mark.parametrize("key", [..., np.s_[1:], np.s_[::-1, ::2], np.s_[:, 1]])
def test_a_view_is_built_again_as_it_lay(key):
    view = unreadable(3, 4)[key]
    library = tensors.library_for(view)
    memory, offset, *layout = library.parts(view)
    built = library.build(memory, offset, *layout)
    assert (built.data.ptr, built.shape, built.strides) == (view.data.ptr, view.shape, view.strides)
    with pytest.raises(ValueError, match="outside its memory"):
        library.build(memory, offset + memory.size, *layout)
