"""The importers need packages that are not always installed."""

import importlib
from types import ModuleType

_PACKAGES = ("google", "ml_dtypes", "onnx", "tensorboardX")


def import_reader(extra: str, needed_by: str) -> ModuleType:
    """An importer's module. It has `read(path, outputs)` and `kernel_named(name)`."""
    try:
        return importlib.import_module(f"{__package__}.{extra}.reader")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _PACKAGES:
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs the {extra} extra: pip install 'dataflow-frames[{extra}]'",
            name=error.name,
        ) from error
