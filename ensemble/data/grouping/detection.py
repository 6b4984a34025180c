"""Combine all evidence that images belong together: columns, file names, variants, sequences and scenes."""

import re
from dataclasses import dataclass

import numpy as np

from ensemble.data import duplicates, splits
from ensemble.data.dataset import GroupSummary
from ensemble.data.decoded_images import DecodedImages
from ensemble.data.grouping.columns import NO_GROUP, hash_group_names, is_flag, is_nested
from ensemble.data.grouping.scenes import find_scene_pairs
from ensemble.data.grouping.sequences import find_sequence_pairs
from ensemble.data.labels import format_quoted_list
from ensemble.data.readers.raw_dataset import ROBOFLOW_NAMES
from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import NO_GROUPING, DataOptions


@dataclass(frozen=True, eq=False)
class Groups:
    ids: np.ndarray  # the split group of each image, which includes its duplicates
    key_pairs: np.ndarray  # the keys of images that a rule links
    name_hashes: list[np.ndarray]  # each image's hashed group name, per column, pattern or naming scheme
    summary: GroupSummary | None


def detect_groups(
    decoded: DecodedImages, duplicate_pairs: np.ndarray, options: DataOptions, compare_pixels: bool, strict: bool = True
) -> Groups:
    """Unless `strict`, accept ambiguous columns and unmatched paths, since evaluation has no option to resolve them."""
    is_enabled, column = options.group_column != NO_GROUPING, None
    columns = decoded.get_group_columns() if is_enabled else {}
    roboflow_names = columns.pop(ROBOFLOW_NAMES, None)
    hashes = {title: hash_group_names(names) for title, names in columns.items()}
    rules: dict[str, np.ndarray] = {}  # row pairs by the rule's description
    if options.group_pattern:
        hashes = {"": hash_group_names(_match_paths(decoded, options.group_pattern, strict))}
        rules[f"pattern {options.group_pattern}"] = _link_equal_hashes(hashes[""])
    elif titles := [key for key in hashes if options.group_column or _is_id(decoded, columns[key], hashes[key])]:
        column = _select_coarsest_column({title: hashes[title] for title in titles}, decoded.name, strict)
        # A finer column still links the rows in which the coarsest is empty.
        nested = [hashes[title] for title in titles if is_nested(hashes[title], hashes[column])]
        rules[f"column {column!r}"] = np.concatenate(list(map(_link_equal_hashes, nested)))
        hashes = {column: hashes[column]}
    elif strict:  # ids that do not repeat here may recur in later data
        hashes = {key: hashes[key] for key in hashes if not _is_attribute(decoded, columns[key], hashes[key])}
    has_id = hashes[column or ""] != NO_GROUP if rules else np.zeros(len(decoded.keys), bool)
    if roboflow_names is not None:
        hashes[ROBOFLOW_NAMES] = hash_group_names(roboflow_names)
        rules[ROBOFLOW_NAMES] = _link_equal_hashes(hashes[ROBOFLOW_NAMES])

    def apply_rules() -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([np.zeros((0, 2), int), *rules.values()])
        return rows, splits.compute_split_groups(decoded.keys, np.concatenate([duplicate_pairs, decoded.keys[rows]]))

    if is_enabled and compare_pixels and not has_id.all():
        from ensemble.data.grouping.variants import find_variant_pairs  # which imports SciPy

        pairs = find_variant_pairs(decoded)  # a few false matches between ids would merge most large groups
        rules["variants of one image"] = pairs[~has_id[pairs].all(axis=1)]
        if column is None and not options.group_pattern:
            rules["similar images adjacent in file order"] = find_sequence_pairs(decoded, duplicate_pairs)
            rules["photographs of one scene"] = find_scene_pairs(decoded, apply_rules()[1])
    rows, ids = apply_rules()
    summary = None
    if len(rows):
        group_ids, sizes = np.unique(ids[np.isin(ids, ids[rows])], return_counts=True)
        examples = tuple(decoded.select_sources(np.flatnonzero(ids == group_ids[sizes.argmax()])[:3]))
        method = " and ".join(rule for rule, pairs in rules.items() if len(pairs))
        summary = GroupSummary(len(sizes), method, int(sizes.sum()), examples, column)
    return Groups(ids, decoded.keys[rows], list(hashes.values()), summary)


def _match_paths(decoded: DecodedImages, pattern: str, strict: bool) -> np.ndarray:
    paths = [source.replace("\\", "/") for source in decoded.select_sources(np.arange(len(decoded.keys)))]
    names = np.array([(match and match[1]) or "" for match in map(re.compile(pattern).search, paths)])
    if strict and len(rows := np.flatnonzero((names == "") & (decoded.source_splits == splits.TRAIN))):
        option = format_option("group_pattern", pattern)
        raise InputError(f"{option} does not match {len(rows):,} of {len(paths):,} paths, such as {paths[rows[0]]}.")
    return names


def _is_attribute(decoded: DecodedImages, names: np.ndarray, hashes: np.ndarray) -> bool:
    """Return whether a column is boolean or follows from the label, as a constant does."""
    return is_flag(names) or is_nested(decoded.labels.astype(np.uint64) + 1, hashes)


def _is_id(decoded: DecodedImages, names: np.ndarray, hashes: np.ndarray) -> bool:
    present = hashes[hashes != NO_GROUP]
    return len(np.unique(present)) < len(present) and not _is_attribute(decoded, names, hashes)


def _select_coarsest_column(hashes: dict[str, np.ndarray], source_name: str, strict: bool) -> str:
    coarsest = [title for title in hashes if all(is_nested(inner, hashes[title]) for inner in hashes.values())]
    if strict and not coarsest:
        raise InputError(
            f"{source_name}: choose the group among the columns {format_quoted_list(list(hashes))} with "
            f"{format_option('group_column')}, or pass {format_option('group_column', NO_GROUPING)}."
        )
    return max(coarsest or hashes, key=lambda title: np.count_nonzero(hashes[title]))


def _link_equal_hashes(hashes: np.ndarray) -> np.ndarray:
    return duplicates.link_equal_values(hashes)[hashes != NO_GROUP]
