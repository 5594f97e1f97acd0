"""The handlers of NumPy's and SciPy's types.

Some go by their names, as importing `numpy.ma`, `numpy.random` or SciPy would slow every start.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.values.arrays import is_dense, is_generator_type, is_sparse_type
from dataflow.values.handlers import Medium, TypeHandler, ValueCategory, named
from dataflow.values.python_types import with_state

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SPARSE_PARTS = {
    **dict.fromkeys(["csr", "csc", "bsr"], ("data", "indices", "indptr")),
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
}
_COMPARED_PARTS = ("data", "indices", "indptr", "coords", "offsets")

_array = functools.partial(
    TypeHandler,
    state=lambda array: array.copy(),
    refill=lambda array, saved: array.__setitem__(..., saved),
    category=ValueCategory.ARRAY,
)


def _subclasses(*bases: type) -> Callable[[type], bool]:
    return lambda kind: issubclass(kind, bases)


def _scalar_parts(value: Any) -> list[Any] | None:
    dtype = value.dtype if type(value) is np.void else value.dtype.str
    return None if value.dtype.hasobject else [dtype, value.tobytes().hex()]


def _scalar(dtype: Any, data: str) -> Any:
    dtype = np.dtype(dtype)
    return np.frombuffer(bytes.fromhex(data), dtype)[0] if dtype.itemsize else dtype.type()


def _sparse_parts(matrix: Any) -> list[Any] | None:
    if not type(matrix).__module__.startswith("scipy.sparse"):
        return None
    names = _SPARSE_PARTS.get(matrix.format)
    parts = [getattr(matrix, name) for name in names] if names else [matrix.tocoo()]
    return [type(matrix).__name__, matrix.shape, *parts]


def _sparse(name: str, shape: tuple[int, ...], *parts: Any) -> Any:
    import scipy.sparse

    form, kind = name[:3], getattr(scipy.sparse, name)
    if not is_sparse_type(kind):
        raise ValueError(f"{name} is no sparse format")
    if form not in _SPARSE_PARTS:
        return kind(*parts)
    matrix = kind(parts, shape=shape)
    if "indptr" in _SPARSE_PARTS[form]:
        matrix.check_format(full_check=True)  # SciPy's kernels trust the indexes.
    return matrix


def _sparse_compared(matrix: Any) -> list[Any] | None:
    parts = (getattr(matrix, name, None) for name in _COMPARED_PARTS)
    return [matrix.shape, *parts] if matrix.format in _SPARSE_PARTS else None


def _refill_sparse(matrix: Any, saved: Any) -> None:
    """Its arrays are written into where they fit, as the caller may hold them too."""
    before, after = vars(matrix), dict(vars(saved))
    for name, part in after.items():
        if is_dense(part) and is_dense(old := before.get(name)) and np.shape(old) == part.shape:
            before[name][...] = part
            after[name] = old
    before.clear()
    before.update(after)


def _bit_generator(name: str, seed: Any, state: dict[str, Any]) -> Any:
    made = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(name)])(seed)
    made.state = state
    return made


def _bits_state(generator: Any) -> tuple[Any, int]:
    bits = getattr(generator, "bit_generator", generator)
    return bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)


def _refill_bits(generator: Any, saved: tuple[Any, int]) -> None:
    bits = getattr(generator, "bit_generator", generator)
    bits.state, spawned = saved
    if type(seed := bits.seed_seq) is np.random.SeedSequence:
        _refill_seed(seed, {**seed.state, "n_children_spawned": spawned})


def _refill_seed(seed: Any, state: dict[str, Any]) -> None:
    np.random.SeedSequence.__init__(seed, **state)  # Its count of children is read-only.


HANDLERS = [
    TypeHandler(
        "scalar",
        _subclasses(np.number, np.bool_, np.datetime64, np.str_),
        _scalar_parts,
        _scalar,
        category=None,
    ),
    TypeHandler("scalar", _subclasses(np.generic), _scalar_parts, _scalar),
    TypeHandler(
        "dtype",
        _subclasses(np.dtype),
        lambda dtype: None if dtype.kind == "T" else [np.lib.format.dtype_to_descr(dtype)],
        np.lib.format.descr_to_dtype,
        category=None,
    ),
    TypeHandler("limits", _subclasses(np.finfo, np.iinfo), category=None),
    # The codec itself saves a plain array of numbers, with the memory that it shares.
    _array(
        "objects",
        np.ndarray,
        lambda array: [array.shape, array.ravel().tolist()] if array.dtype == object else None,
        lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    ),
    _array("matrix", np.matrix, lambda x: [np.asarray(x)], lambda array: array.view(np.matrix)),
    _array(
        "map_view",
        np.memmap,
        lambda x: [np.asarray(x)],
        lambda array: array.view(np.memmap),
        medium=Medium.CHECKPOINT,
    ),
    _array("memmap", np.memmap, lambda x: [np.asarray(x)], lambda array: array),
    _array("masked", named("numpy.ma", "MaskedConstant"), lambda _: [], lambda: np.ma.masked),
    _array(
        "masked_array",
        named("numpy.ma", "MaskedArray"),
        lambda x: [x.data, x._mask, x.fill_value, x.hardmask],
        lambda data, mask, fill, hard: np.ma.array(
            data, mask=mask, fill_value=fill, hard_mask=hard
        ),
        compared=lambda x: [x.data, x.mask, x.fill_value],
    ),
    _array("subclass", _subclasses(np.ndarray)),
    _array(
        "sparse",
        is_sparse_type,
        _sparse_parts,
        _sparse,
        refill=_refill_sparse,
        compared=_sparse_compared,
    ),
    TypeHandler(
        "Generator",
        lambda kind: is_generator_type(kind) and hasattr(kind, "bit_generator"),
        lambda x: [x.bit_generator],
        lambda bits: np.random.Generator(bits),
        state=_bits_state,
        refill=_refill_bits,
        compared=lambda x: [x.bit_generator.state],
        category=ValueCategory.GENERATOR,
    ),
    TypeHandler(
        "RandomState",
        is_generator_type,
        lambda x: [x._bit_generator, x.get_state(legacy=False)],
        lambda bits, state: with_state(np.random.RandomState(bits), "set_state", state),
        state=lambda x: x.get_state(legacy=False),
        refill=lambda x, state: x.set_state(state),
        compared=lambda x: [x.get_state()],
        category=ValueCategory.GENERATOR,
    ),
    TypeHandler(
        "BitGenerator",
        lambda kind: any(map(named("numpy.random", "BitGenerator"), kind.__mro__)),
        lambda x: (
            [name, x.seed_seq, x.state] if (name := type(x).__name__) in _BIT_GENERATORS else None
        ),
        _bit_generator,
        state=_bits_state,
        refill=_refill_bits,
    ),
    TypeHandler(
        "SeedSequence",
        named("numpy.random", "SeedSequence"),
        lambda x: [x.state],
        lambda state: np.random.SeedSequence(**state),
        state=lambda x: x.state,
        refill=_refill_seed,
    ),
]
