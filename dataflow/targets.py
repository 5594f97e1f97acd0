"""Finds the function or the graph, and the arguments that a command line names."""

import functools
import importlib
import json
import os
import re
import runpy
import sys
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataflow.errors import FormatError
from dataflow.forks import fork_safe_lock
from dataflow.loading import IMPORTED, SUFFIXES, load

FILE_MODULE = "<file>"
"""The `__name__` under which the file of a `file.py:function` runs."""

_GRAPH_FILE = re.compile(rf"(.+?({'|'.join(map(re.escape, SUFFIXES))}))(?::(.+))?", re.IGNORECASE)
_NAMED = re.compile(r'([^="{\[]+)=(.+)', re.DOTALL)

_running_a_file = fork_safe_lock()  # `run_path` swaps entries of `sys.modules` and `sys.argv`.


class TargetError(Exception):
    """The message says what could not be found or read, and what to write."""


class Arguments(NamedTuple):
    """The positional and keyword arguments of a call."""

    args: Sequence[Any]
    kwargs: dict[str, Any]


class TargetFilter(Protocol):
    """Refuses a target by raising `TargetError`."""

    def check_source(self, where: str) -> None:
        """Called before a module or a file is run."""

    def check_attribute(self, holder: Any, name: str, value: Any) -> None:
        """Called for each part of the name. The first one's holder is the module's globals."""


def is_file(where: str) -> bool:
    return where.endswith(".py")


def _graph_file(text: str) -> re.Match[str] | None:
    """`model.onnx`, or `graph.pb:y,z` with its outputs. `models.onnx:run` may be a module's."""
    match = _GRAPH_FILE.fullmatch(text)
    is_module = match and match[3] and match[3].isidentifier() and not os.path.exists(match[1])
    return None if is_module and "/" not in text else match


def split_target(text: str) -> tuple[str, str]:
    where, _, name = text.rpartition(":")
    is_module = all(part and "/" not in part for part in where.split("."))
    is_name = all(map(str.isidentifier, name.split(".")))
    if not (is_name and (is_module or is_file(where)) and text.isprintable()):
        raise TargetError(
            f"Expected module:function or file.py:function, or a {', '.join(SUFFIXES)} file, and "
            f"got {text!r}."
        )
    return where, name


def portable_name(target: str | Callable[..., Any]) -> str:
    """A name by which a process in another folder finds a target. Nothing is imported."""
    if isinstance(target, str) and (file := _graph_file(target)):
        if not os.path.isfile(file[1]):
            raise TargetError(f"There is no file {file[1]}. Check its path.")
        return os.path.abspath(file[1]) + target[file.end(1) :]
    if isinstance(target, str):
        where, name = split_target(target)
        return f"{os.path.abspath(where) if is_file(where) else where}:{name}"
    where, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    found: Any = sys.modules.get(where)
    for part in name.split("."):
        found = getattr(found, part, None)
    if where == "__main__" or found is None or found != target:
        raise TargetError(
            f"A worker could not import {name or type(target).__name__}. Define it at the top of "
            "a module other than the main script, or name it as 'module:function'."
        )
    return f"{where}:{name}"


def load_target(
    text: str, guard: TargetFilter | None = None, files: dict[str, dict[str, Any]] | None = None
) -> Any:
    """Import `module:name` or `file.py:name`, looking in the working directory first.

    A graph file runs no code, so it needs no guard. `files` keeps the globals of the files that
    have been run, so that two targets in one share its classes.
    """
    if file := _graph_file(text):
        return _load_graph(file[1], file[3].split(",") if file[3] else None)
    where, name = split_target(text)
    if not is_file(where):
        _look_in(os.getcwd())
    if guard:
        guard.check_source(where)
    found: Any = _run(where, {} if files is None else files)
    for depth, part in enumerate(name.split(".")):
        try:
            holder, found = found, getattr(found, part) if depth else found[part]
        except (KeyError, AttributeError):
            raise TargetError(f"{where} has no {name}. Check the name after the colon.") from None
        if guard:
            guard.check_attribute(holder, part, found)
    return found


def _load_graph(path: str, outputs: list[str] | None) -> Any:
    try:
        return load(path, outputs)
    except OSError as error:
        raise TargetError(f"Cannot read {path}: {error.strerror}. Check its path.") from error
    except (FormatError, ModuleNotFoundError) as error:
        raise TargetError(str(error)) from error


def _run(where: str, files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    try:
        if not is_file(where):
            return vars(importlib.import_module(where))
        _look_in(os.path.dirname(os.path.abspath(where)))
        with _running_a_file:
            if where not in files:
                files[where] = runpy.run_path(where, run_name=FILE_MODULE)
            return files[where]
    except (Exception, SystemExit) as error:
        raise TargetError(f"Cannot import {where}: {type(error).__name__}: {error}") from error


def _look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def load_arguments(
    target: str, texts: Sequence[str], load: Callable[..., Any] | None = None
) -> Arguments:
    """NAME=VALUE is a keyword. An imported graph takes them as one dict, and sets their dtypes.

    `load` takes the place of `load_argument`.
    """
    file = _graph_file(target)
    is_imported = file is not None and file[2].lower() in IMPORTED
    load = functools.partial(load or load_argument, as_arrays=not is_imported)
    args, kwargs = [], {}
    for text in texts:
        named = _NAMED.fullmatch(text)
        if not named or os.path.exists(text) or not (is_imported or named[1].isidentifier()):
            args.append(load(text))
        elif named[1] in kwargs:
            raise TargetError(f"The keyword {named[1]} is given twice. Leave out one of them.")
        else:
            kwargs[named[1]] = load(named[2])
    return Arguments([*args, kwargs], {}) if is_imported and kwargs else Arguments(args, kwargs)


def load_argument(text: str, *, as_arrays: bool = True) -> Any:
    """A JSON value, or a `.npy`, `.npz` or `.mtx` file. Nothing is ever unpickled."""
    try:
        if text.lower().endswith((".npy", ".npz")):
            return _read_numpy(text)
        if text.lower().endswith((".mtx", ".mtx.gz")):
            return _read_matrix_market(text)
        return _with_arrays(json.loads(text)) if as_arrays else json.loads(text)
    except ImportError as error:
        raise TargetError(f"Reading {text} needs SciPy: pip install scipy.") from error
    except Exception as error:  # Each reader has errors of its own for a damaged file.
        shown = text if len(text) <= 200 else f"{text[:100]}...{text[-100:]}"
        raise TargetError(
            f"Cannot read the argument {shown!r}: {str(error).rstrip('.')}. Give a .npy, .npz or "
            ".mtx file, or a JSON value such as 1e-6, '[1.0, 2.0]' or '\"text\"'."
        ) from error


def _with_arrays(value: Any) -> Any:
    """Lists of numbers become arrays, if they are rectangular."""
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    try:
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
    except ValueError:
        pass
    return [_with_arrays(item) for item in value]


def _read_numpy(path: str) -> Any:
    """An array, a dict of them, or the matrix that `scipy.sparse.save_npz` wrote."""
    with open(path, "rb") as file:
        if file.peek(2).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): _read_array(archive.open(name))
                    for name in archive.namelist()
                }
        else:
            return _read_array(file)
    if {"format", "shape", "data"} <= arrays.keys() and arrays["format"].dtype.kind == "S":
        import scipy.sparse

        return scipy.sparse.load_npz(path)
    return arrays


def _read_array(file: Any) -> Any:
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_matrix_market(path: str) -> Any:
    import scipy.io
    import scipy.sparse

    matrix = scipy.io.mmread(path)
    return scipy.sparse.csr_array(matrix) if scipy.sparse.issparse(matrix) else matrix
