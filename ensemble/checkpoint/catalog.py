"""The contents of catalog.json: the checkpoints that should exist, and their metadata.

The first line is a full snapshot. So that a large catalog is not rewritten at every save, each further line is a
change: a catalog of the added entries, or a list of the removed keys.
"""

import json
from dataclasses import dataclass, field
from typing import Self

from ensemble.checkpoint.serialization import decode_document

CATALOG_FILE = "catalog.json"
CheckpointKey = tuple[int, int]  # (member, step)


@dataclass
class Catalog:
    scheduled: set[CheckpointKey] = field(default_factory=set)
    between: set[CheckpointKey] = field(default_factory=set)  # saved on a signal or a timer
    pins: list[int] = field(default_factory=list)
    trained_at: float = 0.0

    @property
    def checkpoints(self) -> list[CheckpointKey]:
        return sorted(self.scheduled | self.between)

    @property
    def entry_count(self) -> int:
        """The number of entries, which estimates the cost of writing a snapshot."""
        return len(self.scheduled) + len(self.between)

    def add(self, key: CheckpointKey, scheduled: bool) -> None:
        (self.between if scheduled else self.scheduled).discard(key)
        (self.scheduled if scheduled else self.between).add(key)

    def merge(self, added: Self) -> None:
        for key in added.checkpoints:
            self.add(key, key in added.scheduled)
        self.trained_at = max(self.trained_at, added.trained_at)

    def remove(self, keys: set[CheckpointKey]) -> None:
        self.scheduled -= keys
        self.between -= keys

    @classmethod
    def parse(cls, content: bytes, location: str) -> Self:
        # A file that was indented by hand is a single document.
        snapshot, *changes = content.split(b"\n") if content.startswith(b'{"') else [content]
        catalog = decode_document(snapshot, cls, location)
        for line in changes[:-1]:  # the text after the last newline is empty, or was truncated by a kill
            if line.startswith(b"["):
                catalog.remove(set(map(tuple, json.loads(line))))
            else:
                catalog.merge(decode_document(line, cls, location))
        return catalog
