"""What libraries keep for each thread, and how another thread comes to have the same."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    """Something that a library keeps for each thread, and that changes what its functions do."""

    module: str
    get: Callable[[Any], Any]
    """Takes the module. It gives a false value for a thread that has changed nothing."""
    set: Callable[[Any, Any], object]
    """Takes that too, and `None` for such a thread's."""


ThreadSettings = dict[_Setting, Any]
"""Those that are not at their defaults."""


# SciPy.

_SPECIAL_DEFAULTS = {"memory": "raise"}


def _special_errors(special: Any) -> dict[str, str]:
    return {k: x for k, x in special.geterr().items() if x != _SPECIAL_DEFAULTS.get(k, "ignore")}


def _set_special_errors(special: Any, state: dict[str, str] | None) -> None:
    defaults = {key: _SPECIAL_DEFAULTS.get(key, "ignore") for key in special.geterr()}
    special.seterr(**defaults | (state or {}))


# PyTorch.


class _Modes(NamedTuple):
    """PyTorch's modes. Leaving inference mode resets the others, so they are one setting."""

    is_inference: bool = False
    records: bool = True
    autocast: tuple[tuple[str, Any], ...] = ()
    """The kinds of device that it is on for, each with its dtype."""
    caches_casts: bool = True


class _Guards(threading.local):
    """Inference mode has no setter. It holds for as long as a guard does."""

    inference: Any = None


_guards = _Guards()
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _casting(torch: Any) -> list[str]:
    """The kinds of device for which autocast is on. Before 2.5, not all can be asked for."""
    is_recent = hasattr(torch, "get_autocast_dtype") and torch.amp.is_autocast_available("mps")
    return [*filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)] if is_recent else []


def _modes(torch: Any) -> _Modes | None:
    modes = _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        tuple((device, torch.get_autocast_dtype(device)) for device in _casting(torch)),
        torch.is_autocast_cache_enabled(),
    )
    return None if modes == _Modes() else modes


def _set_modes(torch: Any, modes: _Modes | None) -> None:
    modes, was_casting = modes or _Modes(), _casting(torch)
    if modes.is_inference != torch.is_inference_mode_enabled():
        if guard := _guards.inference:
            _guards.inference = guard.__exit__(None, None, None)
        else:
            _guards.inference = torch.inference_mode(modes.is_inference)
            _guards.inference.__enter__()
    torch._C._set_grad_enabled(modes.records)
    dtypes = dict(modes.autocast)
    for device in {*_casting(torch), *dtypes}:
        torch.set_autocast_enabled(device, device in dtypes)
        if device in dtypes:
            torch.set_autocast_dtype(device, dtypes[device])
    torch.set_autocast_cache_enabled(modes.caches_casts)
    # So that a block inside the run does not take itself for the outermost, and drop the casts.
    if dtypes and not was_casting:
        torch.autocast_increment_nesting()
    elif was_casting and not dtypes:
        torch.autocast_decrement_nesting()


def drop_stale_casts(settings: ThreadSettings) -> None:
    """Call it on the caller's thread when a run has ended.

    Autocast keeps its casts of weights for the whole process, until a block of it ends. The run
    may have outlasted the caller's.
    """
    if any(type(state) is _Modes and state.autocast for state in settings.values()):
        torch = sys.modules["torch"]
        if not _casting(torch):
            torch.clear_autocast_cache()


def _function_modes(torch: Any) -> tuple[list[Any], Any] | None:
    """The default device is one of these."""
    if not torch._C._len_torch_function_stack():
        return None
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return torch.overrides._get_current_function_mode_stack(), default


def _set_function_modes(torch: Any, state: tuple[list[Any], Any] | None) -> None:
    modes, torch._GLOBAL_DEVICE_CONTEXT.device_context = state or ([], None)
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _torch_streams(cuda: Any) -> tuple[int, list[Any]] | None:
    """The current device, and the streams that are not their devices' defaults."""
    if not cuda.is_initialized():
        return None
    streams = [x for x in map(cuda.current_stream, range(cuda.device_count())) if x.cuda_stream]
    return (cuda.current_device(), streams) if cuda.current_device() or streams else None


def _set_torch_streams(cuda: Any, state: tuple[int, list[Any]] | None) -> None:
    device, streams = state or (0, [])
    _, before = _torch_streams(cuda) or (0, [])
    for stream in [*(cuda.default_stream(x.device) for x in before), *streams]:
        cuda.set_stream(stream)
    cuda._maybe_exchange_device(device)  # `set_device` would make a context there.


def _flushes_denormals(torch: Any) -> bool:
    return sys.float_info.min / 2 == 0


def torch_threads() -> int | None:
    """How many threads this one's ops use. Sums round by that."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return count and int(count())


def adopt_torch_threads(count: int) -> None:
    """It is not undone, as setting it also sets what each new thread starts with."""
    if torch_threads() != count:
        sys.modules["torch"].set_num_threads(count)


# CuPy and JAX.


def _cupy_stream(cuda: Any) -> tuple[int, Any] | None:
    try:
        device, stream = cuda.get_device_id(), cuda.get_current_stream()
    except cuda.runtime.CUDARuntimeError:  # It is installed, and there is no GPU.
        return None
    return (device, stream) if device or stream.ptr else None


def _set_cupy_stream(cuda: Any, state: tuple[int, Any] | None) -> None:
    cuda.Stream.null.use()
    device, stream = state or (0, cuda.Stream.null)
    cuda.Device(device).use()
    stream.use()


def _jax_options(config: Any) -> dict[Any, Any]:
    """Those that a `with` block has set, such as the default device and `enable_x64`."""
    kind, unset = config.config_ext.Config, config.config_ext.unset
    options = (x for x in config.config._value_holders.values() if isinstance(x, kind))
    return {option: x for option in options if (x := option.get_local()) is not unset}


def _set_jax_options(config: Any, options: dict[Any, Any] | None) -> None:
    wanted = dict.fromkeys(_jax_options(config), config.config_ext.unset) | (options or {})
    for option, value in wanted.items():
        option.set_local(value)
        if hook := option._update_thread_local_hook:  # `debug_nans` and the guards work by these.
            hook(None if value is config.config_ext.unset else value)


_SETTINGS = (
    _Setting("scipy.special", _special_errors, _set_special_errors),
    _Setting("torch", _modes, _set_modes),
    _Setting("torch", _function_modes, _set_function_modes),
    _Setting("torch", _flushes_denormals, lambda torch, on: torch.set_flush_denormal(bool(on))),
    _Setting("torch.cuda", _torch_streams, _set_torch_streams),
    _Setting("cupy.cuda", _cupy_stream, _set_cupy_stream),
    _Setting("jax._src.config", _jax_options, _set_jax_options),
)


def thread_settings() -> ThreadSettings:
    found = {}
    for setting in _SETTINGS:
        if module := sys.modules.get(setting.module):
            # Another thread may be half way through importing it.
            with contextlib.suppress(AttributeError):
                found[setting] = setting.get(module)
    return {setting: state for setting, state in found.items() if state}


def change_settings(present: ThreadSettings, wanted: ThreadSettings) -> None:
    for setting in present | wanted:
        if present.get(setting) != wanted.get(setting):
            setting.set(sys.modules[setting.module], wanted.get(setting))


@contextlib.contextmanager
def using_settings(settings: ThreadSettings) -> Iterator[None]:
    before = thread_settings()
    change_settings(before, settings)
    try:
        yield
    finally:
        change_settings(thread_settings(), before)


class Binding(NamedTuple):
    """A state of one thread that no other can be given."""

    package: str
    name: str
    holds: Callable[[Any], object]
    """Takes the package."""
    changes_results: bool = True


_BINDINGS = (
    Binding(
        "jax",
        "a transformation such as jax.grad or jax.jit",
        lambda jax: not jax._src.core.trace_ctx.is_top_level(),
    ),
    Binding(
        "torch",
        "a transformation of torch.func",
        lambda torch: torch._C._are_functorch_transforms_active(),
    ),
    Binding("torch", "torch.jit.trace", lambda torch: torch._C._get_tracing_state()),
    Binding(
        "torch",
        "a dispatch mode",
        lambda torch: torch._C._len_torch_dispatch_stack(),
        changes_results=False,
    ),
    Binding(
        "torch",
        "saved_tensors_hooks",
        lambda torch: torch._C._autograd._top_saved_tensors_default_hooks(True),
        changes_results=False,
    ),
)


def thread_bindings() -> list[Binding]:
    """Those that this thread is in."""
    found = []
    for binding in (x for x in _BINDINGS if x.package in sys.modules):
        with contextlib.suppress(AttributeError, TypeError):  # An older release lacks the test.
            found += [binding] * bool(binding.holds(sys.modules[binding.package]))
    return found
