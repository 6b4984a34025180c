"""Find the table columns that identify a patient, a video or the like, and hash their values."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ensemble.data.inference.table_columns import parse_target_cells
from ensemble.data.labels import get_spelling_key, normalize_cell
from ensemble.data.readers.raw_dataset import GroupCells, ReadOptions
from ensemble.data.readers.tables import Table, parse_boolean

NO_GROUP = 0  # the hash of a missing value

_ENTITY = "patient|subject|subj|participant|person|individual|writer|signer|speaker|lesion|specimen|slide|video|clip"
# Without an id suffix, these are as often attributes: an upper or lower `case`, a control `group`.
_AMBIGUOUS_ENTITY = "case|group|study|series|exam|scan|visit|session|sequence|scene|track|driver|user|animal"
_ID = "(instance)?u{0,2}id|identifier|no|nr|num|number|idx|index"
_GROUP_COLUMN = re.compile(rf"(id)?({_ENTITY})({_ID}|name|code|key|file|path)?|({_AMBIGUOUS_ENTITY})({_ID})")
_MISSING_IDS = ("", "na", "none", "null", "unknown")


def read_group_cells(
    table: Table, cells: Mapping[int, Sequence[str]], reserved: Collection[int | None], options: ReadOptions
) -> list[GroupCells] | None:
    """Return each row's cell in `options.group_column`, or else in each column that is named like a group id."""
    if (named := table.find_column(options.group_column, "group_column")) is not None:
        columns = {named: str(options.group_column)}
    else:
        names = table.normalized_names
        matches = (column for column in cells if column not in reserved and _GROUP_COLUMN.fullmatch(names[column]))
        columns = {column: table.get_title(column) for column in matches}
    rows = zip(*(map(normalize_cell, cells[column]) for column in columns), strict=True)
    return [dict(zip(columns.values(), row, strict=True)) for row in rows] or None


def hash_group_names(names: np.ndarray) -> np.ndarray:
    """Return a uint64 per name that all its spellings share. Runs store these, so the rules are part of the format."""

    def hash_name(name: str | None) -> int:
        if (key := get_spelling_key(name or "").casefold()) in _MISSING_IDS:
            return NO_GROUP
        key = key.lstrip("0") if key.isdecimal() else key
        return int.from_bytes(hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:8])

    distinct, indices = np.unique(names, return_inverse=True)
    return np.array(list(map(hash_name, parse_target_cells(distinct.tolist()))), np.uint64)[indices]


def is_flag(names: np.ndarray) -> bool:
    return all(parse_boolean(name) is not None or name.lower() in ("yes", "no") for name in np.unique(names).tolist())


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether each value of `inner` occurs with only one value of `outer`, ignoring NO_GROUP."""
    pairs = np.unique(np.column_stack([inner, outer])[(inner != NO_GROUP) & (outer != NO_GROUP)], axis=0)
    return len(pairs) == len(np.unique(pairs[:, 0]))
