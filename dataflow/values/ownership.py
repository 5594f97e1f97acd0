"""Whose code a file, a module or a class holds: the user's, or a library's."""

import os
import site
import sys
import sysconfig
from types import ModuleType
from typing import Any

_STANDARD_FOLDER = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = tuple(
    os.path.join(folder, "") for folder in (site.getusersitepackages(), *site.getsitepackages())
)


def is_library_file(path: str) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    return path.startswith((_STANDARD_FOLDER, *_PACKAGE_FOLDERS, "<frozen"))


def is_standard_file(path: str) -> bool:
    return is_library_file(path) and not path.startswith(_PACKAGE_FOLDERS)


def is_standard_module(name: str) -> bool:
    """Whether the module of this name is Python's own, and no file of the user's named like one."""
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    is_named_so = name.partition(".")[0] in sys.stdlib_module_names
    return is_named_so and (path is None or is_library_file(path))


def is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and (
        value.__name__.partition(".")[0] in ("dataflow", "numpy", "scipy")
        or is_library_file(vars(value).get("__file__") or "<frozen")
    )


def is_users(module_name: str | None) -> bool:
    """Whether the module of this name is the user's own, as is one that was never imported."""
    return module_name == "__main__" or not is_library_module(sys.modules.get(module_name or ""))
