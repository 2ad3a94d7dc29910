"""A seed's TensorBoard event file."""

import io
import re
import reprlib
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard.summary import text

from ct_core.storage import append
from ct_core.support import printable

_ABRIDGED = reprlib.Repr()  # config.json has a large matrix in full
_ABRIDGED.maxlist, _ABRIDGED.maxdict, _ABRIDGED.maxstring, _ABRIDGED.maxother = 12, 100, 1000, 1000


class EventFile:
    """TensorBoard events, kept in memory until `flush`.

    A SummaryWriter would cost a thread per seed, and hide a full disk in it.
    """

    def __init__(self, folder: Path, first_step: int, hyperparameters: Mapping[str, Any]) -> None:
        earlier = len(list(folder.glob("events.out.tfevents.*")))
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{earlier:04d}"
        self._buffer = io.BytesIO()
        self._add(Event(file_version="brain.Event:2"))
        # On START, TensorBoard drops what a killed run logged beyond its checkpoint.
        self._add(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
        rows = "".join(f"\n|{name}|{_as_text(value)}|" for name, value in hyperparameters.items())
        table = text("hyperparameters", "|param|value|\n|-|-|" + rows)
        self._add(Event(step=first_step, summary=table))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        event = Event(step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._add(event)

    def flush(self) -> None:
        if self._buffer.tell():
            append(self._path, self._buffer.getvalue())
            self._buffer.seek(0)
            self._buffer.truncate()

    def _add(self, event: Any) -> None:
        """As a TFRecord. TensorBoard's own writer computes its checksums in slow Python."""
        event.wall_time = time.time()
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            checksum = google_crc32c.value(part)
            masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
            self._buffer.write(part + struct.pack("<I", masked))


def _as_text(value: object) -> str:
    """`value` in a cell of a Markdown table, with no character read as markup."""
    value = _ABRIDGED.repr(value) if isinstance(value, dict | list) else value
    return re.sub(r"[|*`\[\]<>&\\]|\b_|_\b", lambda match: f"&#{ord(match[0])};", printable(value))
