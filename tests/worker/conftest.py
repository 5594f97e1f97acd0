import asyncio
import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import PATIENCE, ROOT

from dataflow.worker import JobQueue, runner

COMMAND = [sys.executable, "-c", "from dataflow.cli import app; app()"]


class Clock:
    """Ahead of the real one only by what a test adds, as heartbeat processes use the real one."""

    def __init__(self):
        self.ahead = 0.0

    def __call__(self):
        return time.time() + self.ahead


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory with the module `sample_jobs`. What it imports is forgotten after."""
    shutil.copy(Path(__file__).with_name("sample_jobs.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("DATAFLOW_DB", raising=False)
    monkeypatch.setattr(runner, "POLL", 0.01)
    monkeypatch.setattr(runner, "ROUND", 0.02)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), *([] if "." in name else [tmp_path / name])]
        if any(p and Path(p).is_relative_to(tmp_path) and Path(p).exists() for p in places):
            del sys.modules[name]


@pytest.fixture
def sample(folder):
    module = importlib.import_module("sample_jobs")
    yield module
    module.GO.set()
    for thread in threading.enumerate():
        if thread.name == "dataflow-abandoned":
            thread.join(PATIENCE)


@pytest.fixture
async def queue(folder, clock):
    async with JobQueue("jobs.db", clock=clock) as opened:
        yield opened


@pytest.fixture
def start(folder):
    processes = []

    def start(*args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        processes.append(subprocess.Popen([*COMMAND, *args], env=environment, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def until():
    async def until(condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.01)

    return until
