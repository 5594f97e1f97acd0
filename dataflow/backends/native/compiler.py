"""The script that compiles LLVM assembly to object code, in a process of its own.

Nothing could end a compilation in a thread, and a fault in LLVM would take the application with it.
It takes the cache's folder or an empty argument, reads sources by name, and writes a line for each
with its checksummed object code, all as JSON. It imports nothing of ours, to start quickly.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

ENTRY = "dataflow_entry"
HELPER_ENTRY = "dataflow_help"
YIELD = "dataflow_yield"
VECTOR_LIBRARY = "libmvec.so.1"

MAX_CACHE_BYTES = 64 << 20
_LEAST_FILE_BYTES = 4096


@functools.cache
def host_features() -> str:
    from llvmlite import binding

    try:
        features = str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""
    # Microcode has made these instructions slower than single loads on many Intel processors.
    return features + ",+prefer-no-gather,+prefer-no-scatter" * ("+sse2" in features)


def checksum(code: bytes) -> bytes:
    """It also tells code that was made for another processor."""
    from llvmlite import binding

    host = binding.get_process_triple(), binding.get_host_cpu_name(), host_features()
    return hashlib.sha256(repr(host).encode() + code).digest()


def target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        binding.get_host_cpu_name(), host_features(), opt=2, jit=True
    )


def optimized(source: str, machine: Any) -> Any:
    from llvmlite import binding

    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = binding.parse_assembly(header + source)
    module.verify()
    options = binding.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = True
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def compile_source(source: str) -> bytes:
    """The checksum and the object code."""
    machine = target_machine()
    code = bytes(machine.emit_object(optimized(source, machine)))
    return checksum(code) + code


def keep(path: Path, content: bytes) -> None:
    """Add a file to the cache, and delete those that were used longest ago if it is full."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(content)
    os.replace(temporary, path)
    files = [(other, other.stat()) for other in path.parent.iterdir()]
    total = 0
    for other, status in sorted(files, key=lambda pair: pair[1].st_mtime, reverse=True):
        total += max(status.st_size, _LEAST_FILE_BYTES)
        if total > MAX_CACHE_BYTES:
            other.unlink()


def main(folder: str) -> None:
    for name, source in json.load(sys.stdin).items():
        try:
            content = compile_source(source)
        except RuntimeError as error:
            print(json.dumps({"name": name, "error": str(error)}), flush=True)
            continue
        if folder:
            with contextlib.suppress(OSError):  # The cache only saves time.
                keep(Path(folder, name), content)
        print(json.dumps({"name": name, "content": content.hex()}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
