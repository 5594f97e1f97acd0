"""The process's compiled functions, by source, and the cache of them on disk."""

import contextlib
import ctypes
import functools
import hashlib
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

_CHECKSUM_SIZE = 32
_MAX_COMPILE_SECONDS = 120
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)  # Such a call releases the GIL.

_lock = fork_safe_lock(delays_forks=True)
"""Guards LLVM and the one compilation. Nobody waits for a compiler while holding it."""
_compiling: "list[_Compilation]" = []
in_forked_child(_compiling.clear)  # That process, and its files, are the parent's.


class Routine:
    """The machine code for one source, once there is any."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.function: Callable[[int], int] | None = None
        self.failure: str | None = None
        self.heat = 0.0
        """The seconds that its loop has spent on the default path, in all runs."""
        self.wanted_by: str | None = None
        """The run in which alone it was hot enough to compile."""
        self.is_from_disk = False
        self._engine: Any = None
        self._name = hashlib.sha256(_compiler_text() + source.encode()).hexdigest()
        folder = cache_folder(create=False)
        if folder and (folder / self._name).exists():
            with contextlib.suppress(OSError), _lock:
                self.is_from_disk = self.load((folder / self._name).read_bytes())

    def request(self) -> None:
        """Move its compilation on, without waiting. Call it until there is an outcome."""
        with _lock:
            if _compiling and _compiling[0].finish():
                _compiling.clear()
            if not (_compiling or self.function or self.failure):
                folder = cache_folder(create=True)
                try:
                    _compiling.append(
                        _Compilation(self, str(folder / self._name) if folder else "")
                    )
                except OSError as error:
                    self.failure = f"the compiler could not be started: {error}"

    def load(self, content: bytes) -> bool:
        from llvmlite import binding

        code = content[_CHECKSUM_SIZE:]
        if content[:_CHECKSUM_SIZE] != compiler.checksum(code):
            return False
        engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), compiler.target_machine()
        )
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._engine, self.function = (
            engine,
            _SIGNATURE(engine.get_function_address(compiler.ENTRY)),
        )
        return True


class _Compilation:
    """It talks through files, not pipes, so it needs no thread and can outlive this process."""

    def __init__(self, routine: Routine, path: str) -> None:
        self._routine = routine
        self._deadline = time.monotonic() + _MAX_COMPILE_SECONDS
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        with contextlib.ExitStack() as files, tempfile.TemporaryFile() as source:
            self._output: IO[bytes] = files.enter_context(tempfile.TemporaryFile())
            self._errors: IO[bytes] = files.enter_context(tempfile.TemporaryFile())
            source.write(routine.source.encode())
            source.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", compiler.__file__, path],
                stdin=source,
                stdout=self._output,
                stderr=self._errors,
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the run.
            )
            self._files = files.pop_all()

    def finish(self) -> bool:
        """Give the routine its outcome, if the process has ended."""
        if self._process.poll() is None:
            if time.monotonic() > self._deadline:
                self._process.kill()
            return False
        with self._files:
            self._output.seek(0)
            self._errors.seek(0)
            if not self._routine.load(self._output.read()):
                said = self._errors.read().decode(errors="replace").strip()[-500:]
                self._routine.failure = f"the compiler failed: {said or 'it was stopped'}"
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
