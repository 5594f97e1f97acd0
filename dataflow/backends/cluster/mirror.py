"""Keeps a worker's checkpoints in the caller's folder, so that they need no shared disk."""

import io
from pathlib import Path

from dataflow import events
from dataflow.events import Event
from dataflow.runtime.execution import FolderPath
from dataflow.storage import archive
from dataflow.storage.checkpoints.folder import FORMAT, Folder


class Mirror:
    """The caller's copy of the checkpoints that a cluster's worker writes."""

    def __init__(self, path: FolderPath) -> None:
        self._folder = Folder.at(path)
        self._last_good: Path | None = None

    def read(self) -> dict[str, bytes]:
        with self._folder.trying("read"):
            return {path.name: path.read_bytes() for path in self._folder.files()}

    def take(self, event: Event) -> Event:
        """Write the checkpoint that an event brings, if any. Returns it with the path here."""
        if event["event"] == events.CHECKPOINT_RESUMED:
            self._last_good = self._folder.path / Path(event["path"]).name
        elif event["event"] == events.CHECKPOINT_SAVED:
            content = archive.read(io.BytesIO(event.pop("data")), FORMAT, "A worker's checkpoint")
            with self._folder.trying("write"):
                self._last_good = self._folder.write(*content, keep=self._last_good)
        else:
            return event
        return event | {"path": str(self._last_good)}

    def clear(self) -> None:
        with self._folder.trying("remove"):
            self._folder.clear()
