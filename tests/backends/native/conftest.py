import pytest

from dataflow.backends.native import backend, library


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(cache_home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))


@pytest.fixture
def eager(monkeypatch):
    """Every loop counts as one that was hot in an earlier run, so it waits for its code."""

    def routine_for(source):
        routine = library.routine_for(source)
        routine.wanted_by = "an earlier run"
        return routine

    monkeypatch.setattr(backend, "routine_for", routine_for)
