"""Which code a worker may import and call. A module is judged before any of it has run."""

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from dataflow.graph.nodes import Graph
from dataflow.targets import FILE_MODULE, TargetError, is_file

_INSTALLED = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class Allowed:
    """A `targets.Guard` made of modules, which include their submodules, and of paths.

    With no entries it allows the working directory. A folder's modules become importable.
    """

    def __init__(self, entries: Sequence[str | os.PathLike[str]]) -> None:
        self._entries = [os.fspath(entry) for entry in entries] or [os.getcwd()]
        self._modules: list[str] = []
        self._paths: list[Path] = []
        for entry in self._entries:
            is_name = all(map(str.isidentifier, entry.split("."))) and not is_file(entry)
            if is_name:
                self._modules.append(entry)
            if os.path.exists(entry):
                self._paths.append(Path(entry).resolve())
            elif not is_name:
                raise TargetError(
                    f"Cannot allow {entry!r}: it is neither a module's name nor a path that exists."
                )
        for path in self._paths:
            is_plain_folder = path.is_dir() and not (path / "__init__.py").exists()
            if entries and is_plain_folder and str(path) not in sys.path:
                sys.path.append(str(path))

    def check_source(self, where: str) -> None:
        if is_file(where):
            if not self._has_file(where):
                raise self._refusal(where)
        elif not self._has_name(where):
            for module, file in _files_run_by(where):
                if not self._has_file(file):
                    raise self._refusal(module)

    def check_attribute(self, holder: Any, name: str, value: Any) -> None:
        """An allowed module must not be a way to what it has imported, as in `jobs:os.system`."""
        if name.startswith("__"):
            raise TargetError(f"{name} is not allowed in a job's name. Name a function.")
        exported = holder.get("__all__", ()) if isinstance(holder, dict) else ()
        if isinstance(value, Graph) or (name in exported and not isinstance(value, ModuleType)):
            return
        while isinstance(value, functools.partial):
            value = value.func
        owner = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", None)
        owner = owner or type(value).__module__
        file = getattr(sys.modules.get(owner), "__file__", None)
        if owner != FILE_MODULE and not self._has_name(owner) and not self._has_file(file):
            raise self._refusal(owner, f", where {name} comes from," * (name != owner))

    def _has_name(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self._modules)

    def _has_file(self, file: str | None) -> bool:
        if file is None:
            return False
        path = Path(os.path.realpath(file))
        return any(
            path.is_relative_to(root) and not _is_installed_below(root, path)
            for root in self._paths
        )

    def _refusal(self, what: str, aside: str = "") -> TargetError:
        return TargetError(
            f"{what}{aside} is not allowed: this worker runs only code from "
            f"{', '.join(self._entries)}. If you trust it, start a worker with --allow {what}, "
            "and retry the job."
        )


def _files_run_by(module: str) -> Iterator[tuple[str, str | None]]:
    """The packages above a module and the module itself, each with its file, if it has one."""
    parts = module.split(".")
    folders: list[str] = []
    for depth, part in enumerate(parts, 1):
        try:
            # Given a dotted name, `importlib.util.find_spec` would import the parents.
            spec = PathFinder.find_spec(part, folders) if depth > 1 else _find_top(part)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            raise TargetError(
                f"Cannot import {module}: there is no such module in {os.getcwd()} or on the "
                "worker's path. Check the name, and where the worker was started."
            )
        folders = list(spec.submodule_search_locations or ())
        if spec.origin or not folders:  # A namespace package runs no code.
            yield ".".join(parts[:depth]), spec.origin if spec.has_location else None


def _find_top(name: str) -> ModuleSpec | None:
    importlib.invalidate_caches()  # The file may be newer than the worker.
    return importlib.util.find_spec(name)


def _is_installed_below(root: Path, file: Path) -> bool:
    """Whether a file belongs to a Python or a virtualenv that happens to lie inside `root`."""
    return any(
        folder.name in _INSTALLED or folder == _STANDARD_LIBRARY or (folder / "pyvenv.cfg").exists()
        for folder in file.parents
        if folder != root and folder.is_relative_to(root)
    )
