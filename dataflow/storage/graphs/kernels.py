"""Finds a saved call's kernel by its name: among the loadable ones, or the caller's own ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from dataflow.errors import FormatError
from dataflow.frontend.importers.extras import import_reader
from dataflow.ops.base import Kernel
from dataflow.ops.library.custom import CustomOp, custom_op_of
from dataflow.ops.library.loadable import loadable_kernel
from dataflow.ops.library.read_only_arguments import EVERY_CONTAINER

Ops = Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]]


def library_kernel(name: str, *, is_pure: bool) -> Kernel | None:
    package = name.partition(".")[0]
    if package in ("onnx", "tensorflow"):
        find = getattr(import_reader(package, f"The op {name}"), "kernel_named", None)
        return find(name) if find else None
    return loadable_kernel(name, is_pure=is_pure)


def traits_of(kernel: Kernel) -> dict[str, bool]:
    """What the order of a graph's ops assumes about one of the user's."""
    return {"pure": kernel.pure, "ordered": kernel.ordered, "async": kernel.is_async}


class Kernels:
    """The kernels that one graph file may name."""

    def __init__(self, ops: Ops, file: str) -> None:
        pairs = ops.items() if isinstance(ops, Mapping) else ((op.__name__, op) for op in ops)
        self._given, self._file = dict(pairs), file
        self._made: dict[tuple[str, bool], Kernel] = {}
        self._unknown: dict[str, None] = {}
        self._missing: dict[str, None] = {}

    def library(self, name: str, *, is_pure: bool) -> Kernel:
        if kernel := library_kernel(name, is_pure=is_pure):
            return kernel
        self._unknown[name] = None
        return Kernel(name, tuple)

    def custom(self, name: str, traits: dict[str, bool], *, in_order: bool) -> Kernel:
        if name not in self._given:
            self._missing[name] = None
            return Kernel(name, tuple)
        if (name, in_order) not in self._made:
            function = self._given[name]
            plain = CustomOp(function, traits["pure"], traits["ordered"], 0, None)
            kernel = (custom_op_of(function) or plain).kernel(EVERY_CONTAINER if in_order else ())
            if traits_of(kernel) != traits:
                raise FormatError(
                    f"{self._file} was saved with the op {name} as {traits}, and was given one "
                    f"that is {traits_of(kernel)}. Declare it as it was, or save the graph again."
                )
            self._made[name, in_order] = replace(kernel, name=name)
        return self._made[name, in_order]

    def check(self) -> None:
        """Refuse the file if it names any kernel that was not found, and name them all."""
        if self._unknown:
            raise FormatError(
                f"{self._file} calls {_listed(self._unknown)}, which a graph file may not. It is "
                "damaged, or needs a later release or a later NumPy."
            )
        if self._missing:
            raise FormatError(
                f"{self._file} uses ops of yours, whose code a file does not hold: "
                f"{_listed(self._missing)}. Pass them in, as in df.load(path, ops=[...])."
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"{name:.80}" for name in names)
