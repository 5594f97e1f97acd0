"""Finds the function and the arguments that a command line names."""

import importlib
import json
import operator
import os
import runpy
import sys
from typing import Any

import numpy as np


class TargetError(Exception):
    """The message says what could not be found or read, and what to write."""


def load_target(text: str) -> Any:
    """Import `module:name` or `file.py:name`, looking in the working directory first."""
    where, _, name = text.rpartition(":")
    if not where or not name:
        raise TargetError(f"Expected module:function or file.py:function, and got {text!r}.")
    is_file = where.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd())
    try:
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except Exception as error:
        raise TargetError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    first, _, rest = name.partition(".")
    try:
        return operator.attrgetter(rest)(names[first]) if rest else names[first]
    except (KeyError, AttributeError):
        raise TargetError(f"{where} has no {name}. Check the name after the colon.") from None


def load_argument(text: str) -> Any:
    """A `.npy` file, or a JSON value. A JSON list becomes an array."""
    try:
        if text.endswith(".npy"):
            return np.load(text)
        value = json.loads(text)
        return np.array(value) if isinstance(value, list) else value
    except (OSError, ValueError, EOFError, RecursionError) as error:
        raise TargetError(
            f"Cannot read the argument {text!r}: {error}. Give a .npy file or a JSON value, "
            "such as 1e-6, '[1.0, 2.0]' or '\"text\"'."
        ) from error
