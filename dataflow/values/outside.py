"""The objects that stand for the world outside a run: where it writes, and whom it waits for.

They are neither saved nor compared. What a run does to them is an effect, and may happen again.
"""

import io
from typing import Any

from dataflow.values.handlers import by_type, is_within

_PACKAGES = (
    *("logging", "structlog", "loguru", "rich", "matplotlib", "prometheus_client"),
    *("tensorboardX", "torch.utils.tensorboard", "mlflow", "wandb"),
    *("threading", "asyncio", "_asyncio", "anyio", "concurrent", "multiprocessing", "subprocess"),
    *("joblib.parallel", "distributed", "dataflow.runtime", "dataflow.worker", "threadpoolctl"),
    *("socket", "ssl", "http.client", "httpx", "requests.sessions", "urllib3", "tempfile"),
)
_TYPES = {
    *(("_thread", name) for name in ("lock", "RLock")),
    ("_csv", "writer"),
    ("joblib.memory", "Memory"),
    ("os", "_Environ"),
    ("random", "SystemRandom"),
    ("sqlite3", "Connection"),
}


def is_outside_module(name: str) -> bool:
    return is_within(name, *_PACKAGES)


@by_type
def is_outside_type(kind: type) -> bool:
    return is_outside_module(kind.__module__) or (kind.__module__, kind.__name__) in _TYPES


@by_type
def _is_file_type(kind: type) -> bool:
    return issubclass(kind, io.IOBase) and kind not in (io.StringIO, io.BytesIO)


def is_outside(value: Any) -> bool:
    if _is_file_type(kind := type(value)):
        return bool(value.closed or (value.writable() and not _is_updated(value)))
    return is_outside_type(kind)


def _is_updated(file: Any) -> bool:
    """Whether it was opened to be read too. A temporary file with no name is only for output."""
    mode, name = getattr(file, "mode", ""), getattr(file, "name", None)
    return type(mode) is str and mode.startswith("r") and type(name) is str and name[:1] != "<"
