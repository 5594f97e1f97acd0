"""Finds vectorized forms of `exp`, `log` and the like, in glibc's libmvec."""

import ctypes
import functools
from typing import NamedTuple

from dataflow.backends.native.compiler import VECTOR_LIBRARY, host_features

_INSTRUCTION_SETS = ("+sse2", "b", 128), ("+avx2", "d", 256), ("+avx512dq", "e", 512)
"""The feature that each needs, its letter in the vector function ABI, and its bits."""


class VectorVariant(NamedTuple):
    """A function that takes so many lanes at once."""

    symbol: str
    lanes: int


@functools.cache
def variants(function: str, arguments: int, bits: int) -> list[VectorVariant]:
    """Those of a C function that this machine has. Code that named another could not be loaded."""
    try:
        library = ctypes.CDLL(VECTOR_LIBRARY)
    except OSError:
        return []
    features = host_features().split(",")
    found = [
        VectorVariant(f"_ZGV{letter}N{width // bits}{'v' * arguments}_{function}", width // bits)
        for feature, letter, width in _INSTRUCTION_SETS
        if feature in features
    ]
    return [variant for variant in found if hasattr(library, variant.symbol)]
