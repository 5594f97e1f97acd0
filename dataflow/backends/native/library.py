"""The process's compiled functions, by source, and the cache of them on disk."""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from dataflow.backends.native import compiler
from dataflow.forks import fork_safe_lock, in_forked_child

HOT = 0.01
"""Code is compiled once its work has taken this many seconds on the default path, in all runs."""

_CHECKSUM_SIZE = 32
_MAX_COMPILE_SECONDS = 120
# Calls of these types release the GIL.
_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_HELPER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_lock = fork_safe_lock(delays_forks=True)
"""Guards LLVM and the one compilation. Nobody waits for a compiler while holding it."""
_queue: "dict[Routine, None]" = {}
"""Those that wait for the next compilation."""
_compiling: "list[_Compilation]" = []
in_forked_child(_compiling.clear)  # That process, and its files, are the parent's.


class Routine:
    """The machine code for one source, once there is any."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.name = hashlib.sha256(_compiler_text() + source.encode()).hexdigest()
        self.function: Callable[[Any], int] | None = None
        self.helper: Callable[[Any, int, int], None] | None = None
        """What other threads call to take parts of its loops, if it has any in parts."""
        self.failure: str | None = None
        self.is_from_disk = False
        self._heat = 0.0
        self._engine: Any = None
        folder = cache_folder(create=False)
        if folder and (path := folder / self.name).exists():
            with contextlib.suppress(OSError), _lock:
                self.is_from_disk = self.load(path.read_bytes())
                os.utime(path)  # A full cache drops what was used longest ago.

    @property
    def is_settled(self) -> bool:
        return bool(self.function or self.failure)

    def is_ready(self) -> bool:
        self.warm(0.0)
        return self.function is not None

    def warm(self, seconds: float) -> None:
        """Count time that its work has taken on the default path. It never waits."""
        self._heat += seconds
        if self._heat >= HOT and not self.is_settled:
            self.request()

    def request(self) -> None:
        """Move its compilation on. Call it until it `is_settled`."""
        with _lock:
            if _compiling and _compiling[0].finish():
                _compiling.clear()
            if not (self.is_settled or (_compiling and self.name in _compiling[0].routines)):
                _queue[self] = None
            if _queue and not _compiling:
                routines = [*_queue]
                _queue.clear()
                try:
                    _compiling.append(_Compilation(routines))
                except OSError as error:
                    for routine in routines:
                        routine.failure = f"the compiler could not be started: {error}"

    def load(self, content: bytes) -> bool:
        code = content[_CHECKSUM_SIZE:]
        if content[:_CHECKSUM_SIZE] != compiler.checksum(code):
            return False
        binding = _linker()
        engine = self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), compiler.target_machine()
        )
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        if compiler.HELPER_ENTRY in self.source:
            self.helper = _HELPER_TYPE(engine.get_function_address(compiler.HELPER_ENTRY))
        self.function = _ENTRY_TYPE(engine.get_function_address(compiler.ENTRY))
        return True


@functools.cache
def _linker() -> Any:
    """llvmlite, once it knows all the symbols that our code may name."""
    from llvmlite import binding

    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    binding.add_symbol(compiler.YIELD, ctypes.cast(give_way, ctypes.c_void_p).value)
    with contextlib.suppress(RuntimeError):  # Then no source names its functions.
        binding.load_library_permanently(compiler.VECTOR_LIBRARY)
    return binding


class _Compilation:
    """It talks through files, not pipes, so it needs no thread and can outlive this process."""

    def __init__(self, routines: list[Routine]) -> None:
        self.routines = {routine.name: routine for routine in routines}
        self._deadline = time.monotonic() + _MAX_COMPILE_SECONDS
        with contextlib.ExitStack() as files, tempfile.TemporaryFile() as sources:
            self._output: IO[bytes] = files.enter_context(tempfile.TemporaryFile())
            self._errors: IO[bytes] = files.enter_context(tempfile.TemporaryFile())
            sources.write(json.dumps({x.name: x.source for x in routines}).encode())
            sources.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", compiler.__file__, cache_folder(create=True) or ""],
                stdin=sources,
                stdout=self._output,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is for the run.
            )
            self._files = files.pop_all()

    def finish(self) -> bool:
        """Give the routines their outcomes, if the process has ended."""
        if self._process.poll() is None:
            if time.monotonic() > self._deadline:
                self._process.kill()
            return False
        with self._files:
            self._output.seek(0)
            self._errors.seek(0)
            lines = [json.loads(line) for line in self._output if line.endswith(b"\n")]
            said = self._errors.read().decode(errors="replace").strip() or "it was stopped"
        outcomes = {line["name"]: line for line in lines}
        for name, routine in self.routines.items():
            outcome = outcomes.get(name, {})
            if not routine.load(bytes.fromhex(outcome.get("content", ""))):
                routine.failure = f"the compiler failed: {outcome.get('error', said)[-500:]}"
        return True


routine_for = functools.lru_cache(maxsize=512)(Routine)


def cache_folder(*, create: bool) -> Path | None:
    """The cache holds code that will be run, so a folder that others can write to is not used."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "dataflow-native"
        if create:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder if stat.S_ISDIR(status.st_mode) else None


@functools.cache
def _compiler_text() -> bytes:
    return Path(compiler.__file__).read_bytes()
