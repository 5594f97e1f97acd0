"""The handlers of `tqdm`'s progress bars, and of the iterators of loops over them."""

import gc
import importlib
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from dataflow.values.handlers import is_within, of_a_run

_MODULES = ("tqdm.std", "tqdm.asyncio", "tqdm.auto", "tqdm.notebook")
_OPTIONS = (
    *("desc", "total", "leave", "ncols", "mininterval", "maxinterval", "ascii", "disable"),
    *("unit", "unit_scale", "unit_divisor", "smoothing", "bar_format", "postfix", "colour"),
)
_STREAMS = ("stderr", "stdout")


class BarIterator:
    """The rest of a loop over a progress bar. It stands in for the bar's own generator."""

    def __init__(self, bar: Any, items: Iterator[Any], taken: int) -> None:
        self.bar, self.items, self.taken = bar, items, taken

    def __iter__(self) -> "BarIterator":
        return self

    def __next__(self) -> Any:
        self.bar.update(self.taken - self.bar.n)
        try:
            item = next(self.items)
        except StopIteration:
            self.bar.close()
            raise
        self.taken += 1
        return item


def _is_bar(kind: type) -> bool:
    return any(x.__name__ == "tqdm" and x.__module__ == "tqdm.std" for x in kind.__mro__)


def _bar_parts(bar: Any) -> list[Any] | None:
    kind = type(bar)
    if kind.__module__ not in _MODULES:
        return None
    options = {name: vars(bar)[name] for name in _OPTIONS if name in vars(bar)}
    file = getattr(vars(bar).get("fp"), "_wrapped", None)
    stream = next((name for name in _STREAMS if getattr(sys, name) is file), None)
    return [kind.__module__, bar.iterable, bar.n, options, stream]


def _bar(module: str, iterable: Any, count: Any, options: dict[str, Any], stream: Any) -> Any:
    """A bar that wrote into a file of its own goes on on standard error."""
    kind = importlib.import_module(_MODULES[_MODULES.index(module)]).tqdm
    file = getattr(sys, stream) if stream in _STREAMS else None
    settings = {name: options[name] for name in _OPTIONS if name in options}
    postfix = settings.pop("postfix", None)
    bar = kind(iterable, initial=count, file=file, **settings)
    bar.postfix = postfix
    return bar


def _refill_bar(bar: Any, count: Any) -> None:
    bar.n = bar.last_print_n = count


def _loop_parts(generator: Any) -> list[Any] | None:
    """The bar, what is left of its items, and how many it has given."""
    frame = generator.gi_frame
    is_tqdms = frame and is_within(frame.f_globals.get("__name__"), *_MODULES)
    if not is_tqdms or generator.gi_code.co_name != "__iter__":
        return None
    variables = frame.f_locals
    bar = variables["self"]
    if not generator.gi_suspended:
        return [bar, iter(bar.iterable), bar.n]
    # The iterator of the generator's `for` is on its stack, which comes after its variables.
    items = [x for x in gc.get_referents(generator) if isinstance(x, Iterator)][-1]
    if type(items) is GeneratorType and (inner := _loop_parts(items)) and inner[0] is bar:
        return inner  # A notebook's bar wraps the plain one's generator.
    return [bar, items, variables["n"] + 1 if "n" in variables else bar.n]


HANDLERS = [
    of_a_run(
        "bar",
        _is_bar,
        _bar_parts,
        _bar,
        state=lambda bar: bar.n,
        refill=_refill_bar,
        members=lambda bar: {"iterable": bar.iterable, "total": bar.total, "n": bar.n},
    ),
    of_a_run("bar_iterator", BarIterator, lambda x: [x.bar, x.items, x.taken], BarIterator),
    of_a_run("bar_iterator", GeneratorType, _loop_parts, BarIterator),
]
