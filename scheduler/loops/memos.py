"""Lets generated code keep the results that a converted loop would compute again."""

from collections.abc import Hashable
from typing import Any

import numpy as np

Memo = dict[Hashable, Any]

LIFETIME = 32
"""After so many iterations, a pause empties a loop's memo. It may wait for another thread."""

_REUSED_BYTES = 256 << 10


def keep(memo: Memo, key: Hashable, value: Any) -> Any:
    memo[key] = value
    return value


def keep_operand(memo: Memo, key: Hashable, value: Any) -> Any:
    """For the operand of an operator, which NumPy overwrites if it is large and nothing holds it.

    That decides the order of the result's axes in memory, and so the rounding of later sums. On a
    list or a tuple, an operator would pass the same items on each time.
    """
    is_large = type(value) is np.ndarray and value.ndim > 1 and value.nbytes >= _REUSED_BYTES
    if is_large or isinstance(value, list | tuple):
        memo.pop(key, None)
    else:
        memo[key] = value
    return value
