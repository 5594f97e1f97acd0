"""One run at a time has a folder, and what it writes there reaches the disk."""

import asyncio
import errno
import os
import subprocess
import sys

import pytest
from support import PATIENCE

import dataflow as df
from dataflow.storage import archive
from dataflow.storage.checkpoints.folder import Folder


def count(n):
    return df.while_loop(lambda k: k < n, lambda k: k + 1, 0)


@pytest.mark.parametrize("is_saved", [False, True])
async def test_a_second_run_in_this_process_is_told_that_the_folder_is_in_use(tmp_path, is_saved):
    waiting, opened, folder = asyncio.Event(), asyncio.Event(), tmp_path / "new"

    @df.op
    async def gate(k):
        waiting.set()
        await opened.wait()
        return k + 1

    async with df.Session() as session:
        first = session.start(lambda: df.while_loop(lambda k: k < 3, gate, 0), checkpoint=folder)
        await waiting.wait()
        assert not is_saved or await first.save()
        files = os.listdir(folder)
        with pytest.raises(df.CheckpointError, match="in use by another run") as caught:
            await session.run(count, 5, checkpoint=folder)
        assert caught.value.cause == "busy" and set(files) <= set(os.listdir(folder))
        opened.set()
        assert await first == 3
        assert await session.run(count, 5, checkpoint=folder) == 5


HOLDER = """
import os, sys
from dataflow.storage.checkpoints.folder import Folder

Folder(sys.argv[1]).claim()
if not os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_the_lock_ends_with_its_process_though_a_child_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"forked\n"
        with pytest.raises(df.CheckpointError, match="in use"):
            df.run(count, 5, checkpoint=tmp_path)
        holder.kill()
        holder.wait(PATIENCE)
        assert df.run(count, 5, checkpoint=tmp_path) == 5
    assert not os.listdir(tmp_path)


def test_a_run_that_saves_nothing_leaves_no_folder(tmp_path):
    assert df.run(count, 5, checkpoint=tmp_path / "unused") == 5
    assert not os.listdir(tmp_path)


def test_a_folder_that_cannot_be_made_is_a_fault_of_the_disk(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(df.CheckpointError) as caught:
        df.run(count, 5, checkpoint=tmp_path / "file" / "saved")
    assert caught.value.cause == "disk"


def test_a_released_folder_can_be_claimed_again(tmp_path):
    first, second = Folder(tmp_path), Folder(tmp_path)
    first.claim()
    with pytest.raises(df.CheckpointError, match="in use"):
        second.claim()
    first.release()
    second.claim()
    second.release()


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2), (errno.EIO, ["full", "error"])],
)
def test_macos_is_asked_to_flush_the_drives_cache(tmp_path, monkeypatch, failure, expected):
    fcntl, calls = pytest.importorskip("fcntl"), []

    def control(descriptor, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        macos.setattr(fcntl, "fcntl", control)
        macos.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
        try:
            with archive.replacing(tmp_path / "file") as file:
                file.write(b"data")
        except OSError:
            calls.append("error")
    assert calls == expected
