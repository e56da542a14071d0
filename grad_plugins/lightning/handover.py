"""Brings a run back from a spawned process. Lightning itself returns only the weights."""

import multiprocessing
import os
import pickle
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any


def _remove(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)


class Handover:
    """A file whose name the parent settles before any worker starts, and that only it deletes."""

    def __init__(self) -> None:
        self._home = os.getpid()
        self._path = Path(tempfile.gettempdir()) / f"grad-plugins-{uuid.uuid4().hex}"
        weakref.finalize(self, _remove, self._path, self._home)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handover":
        return Handover()

    def send(self, thing: object) -> None:
        """From a worker of the process that made this; elsewhere it does nothing."""
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == self._home:
            self._path.unlink(missing_ok=True)
            with open(
                os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                pickle.dump(thing, file)

    def receive(self) -> Any:
        """What was sent since the last call, or None."""
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            return None
        _remove(self._path, self._home)
        return pickle.loads(data)
