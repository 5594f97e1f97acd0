import sys

import pytest

from dataflow.backends.native import backend, compiler, library, regions


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(cache_home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    backend._programs_for.cache_clear()


@pytest.fixture
def eager(monkeypatch):
    """All code is compiled at first sight, in this process, and kept however little it gains."""

    def compile_now(routine):
        with library._lock:
            routine.function or routine.load(compiler.compile_source(routine.source))

    def strictly(translate):
        def checked(*args, **kwargs):
            try:
                return translate(*args, **kwargs)
            except backend.NoNativeForm:
                raise
            except Exception as error:
                faults.append(error)
                raise

        return checked

    faults = []
    monkeypatch.setattr(library, "HOT", 0)
    monkeypatch.setattr(library.Routine, "request", compile_now)
    monkeypatch.setattr(backend, "_TRIAL_STRETCHES", sys.maxsize)
    monkeypatch.setattr(backend, "translate_loop", strictly(backend.translate_loop))
    monkeypatch.setattr(regions, "translate_calls", strictly(regions.translate_calls))
    monkeypatch.setattr(regions, "LARGE", 0)
    monkeypatch.setattr(regions, "_TRIAL_CALLS", sys.maxsize)
    yield
    if faults:
        raise faults[0]
