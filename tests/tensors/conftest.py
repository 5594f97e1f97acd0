"""The libraries and devices that a test of the standard runs on. Those that are absent skip."""

from types import SimpleNamespace

import numpy as np
import pytest

from dataflow.values import tensors

PLACES = "strict strict:device1 torch jax torch:cuda jax:gpu cupy:cuda".split()  # noqa: SIM905


def _needs_gpu(is_there):
    if not is_there:
        pytest.skip("needs a GPU")


def _library(name, device):
    if name == "strict":
        xp = pytest.importorskip("array_api_strict")
        return xp, xp.Device(device or "CPU_DEVICE")
    module = pytest.importorskip(name)
    if name == "jax":
        _needs_gpu(not device or module.default_backend() == device)
        return module.numpy, module.devices(device or "cpu")[0]
    _needs_gpu(not device or module.cuda.is_available())
    return module, (device or "cpu") if name == "torch" else None


@pytest.fixture(params=PLACES)
def place(request):
    """`make` gives a float32 tensor there, and `read` gives NumPy's copy of one."""
    name, _, device = request.param.partition(":")
    xp, device = _library(name, device)
    options = {"dtype": xp.float32} | ({"device": device} if device else {})
    return SimpleNamespace(
        name=name,
        xp=xp,
        make=lambda data: xp.asarray(np.array(data, np.float32), **options),
        read=lambda tensor: np.array(tensors.library_for(tensor).to_numpy(tensor)),
    )
