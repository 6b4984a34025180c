"""Normalize, encode and match class labels, and detect regression targets and tag lists."""

import re
import statistics
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble.errors import InputError
from ensemble.option_formatting import format_option

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
MAX_SMALL_CLASS_COUNT = 20

_DIGITS = re.compile(r"([0-9]+)")
_INTEGRAL_FLOAT = re.compile(r"-?\d+([.,]0+|(\.\d+)?[eE]\+\d{1,2})")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")  # or an integer written with three decimals
_MISSING_VALUE = re.compile(r"nan|NaN|#?[Nn]/[Aa]|#[A-Z/0]+[!?]|")
_MISSING_NUMBER = re.compile(r"na|null|none|-?inf", re.IGNORECASE)  # missing values only in a numeric column
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])|(?<=\D)[\s_]+|[\s_]+(?=\D)")  # not within 1_2 or -1
_CASE_INSENSITIVE_WORDS = ("no", "ok", "ng", "on", "up", "in", "go", "ja", "si", "tv")  # short, but not symbols
_CASE_SENSITIVE_WORD = re.compile(r".|(?:(.)\1)+")  # the letters a and A, and genotypes such as Aa and AA
_GROUPED_INTEGER = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+|-?[1-9]\d{0,2}(\.000|(\.\d{3}){2,})")
_NUMBER = re.compile(r"[$€£]?([-+]?\d*[.,]?\d+([eE][-+]?\d+)?)%?")
_QUANTITY_NAME = re.compile(
    r"(?<![a-z])((bone)?age|price|cost|score|rating|count|amount|weight|mass|length|area|distance|angle|speed"
    r"|temperature|salary|year|month)s?$"
)
_CLASS_NAME = re.compile(
    r"class|label|categor|target|species|breed|type|identity|person|subject|char|letter|digit|symbol|sign|code"
    r"|(ids?|idx|index|(?<![a-z])(y|cls|cat))$"
)
_TAG_DELIMITERS = (re.compile(r"\s*[,;|+/&:#]\s*"), re.compile(r"[\s,;|]+"))


@dataclass(frozen=True, eq=False)
class Labels:
    names: tuple[str, ...]
    codes: np.ndarray  # each image's index in `names`


# A list has table cells or directory names, an array is as stored, and `Labels` has the source's class order.
type Targets = list[str] | np.ndarray | Labels


def get_natural_sort_key(text: str) -> tuple[list[Any], str]:
    """Return a key that sorts 2 before 10 and ignores case and Unicode composition."""
    parts: list[Any] = _DIGITS.split(normalize_name(text).casefold())
    # Compare by length and then by digits, since int() refuses more than 4,300 digits.
    parts[1::2] = [(len(digits), digits) for digits in (part.lstrip("0") for part in parts[1::2])]
    return parts, text


def normalize_name(text: str) -> str:
    # macOS stores accents and Hangul decomposed, and most other systems composed.
    return unicodedata.normalize("NFC", text).strip()


def normalize_cell(text: str) -> str:
    """Normalize a table cell. Tools that store numbers as floats write 3 as 3.0 or 3.0e+00."""
    text = normalize_name(text.strip("\0"))
    if text.isdecimal() and not text.isascii():
        return "".join(str(int(digit)) for digit in text).lstrip("0") or "0"
    if _THOUSANDS.fullmatch(text) and "," in text:
        return text
    if _INTEGRAL_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text


def normalize_labels(cells: Collection[str]) -> dict[str, str]:
    """Return the class name for each distinct cell of one column. The other cells decide whether 1.000 is 1."""
    names = {cell: normalize_cell(cell) for cell in cells}
    ambiguous = [cell for cell in cells if _THOUSANDS.fullmatch(cell)]
    if "0,000" in cells:
        return names | {cell: cell[:-4] for cell in ambiguous}
    return names | {cell: cell for cell in ambiguous} if any(map(str.isdecimal, cells)) else names


def merge_equal_labels(names: Sequence[str], codes: np.ndarray) -> Labels:
    """Return labels with equal `names` merged and in natural sort order."""
    ordered = sorted(set(names), key=get_natural_sort_key)
    indices = {name: index for index, name in enumerate(ordered)}
    return Labels(tuple(ordered), np.array([indices[name] for name in names], np.int32)[codes])


def encode_labels(targets: Targets, source_name: str) -> Labels:
    if isinstance(targets, Labels):
        return targets
    return encode_strings(targets) if isinstance(targets, list) else encode_array(targets, source_name)


def encode_strings(names: Sequence[str]) -> Labels:
    indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return merge_equal_labels(list(indices), np.array([indices[name] for name in names], np.int32))


def encode_array(values: Any, source_name: str) -> Labels:
    """Encode integers, strings or one-hot rows."""
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2:
        array = _decode_one_hot(array, source_name)
    if array.ndim != 1:
        raise InputError(f"{source_name}: expected one label per image, received labels of shape {array.shape}.")
    if array.dtype.kind == "f":
        is_invalid = ~np.isfinite(array) | (array != np.rint(array))
        _reject_invalid_labels(is_invalid, array, source_name, "is not an integer")
        array = array.astype(np.int64)
    if array.dtype.kind in "biu":
        distinct, codes = np.unique(array, return_inverse=True)
        return Labels(tuple(str(int(value)) for value in distinct), codes.astype(np.int32))
    if array.dtype.kind == "O":
        missing = np.array([value is None or value != value for value in array], bool)
        _reject_invalid_labels(missing, array, source_name, "is missing")
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    distinct, codes = np.unique(array.astype(str), return_inverse=True)
    names = list(normalize_labels(distinct.tolist()).values())
    missing_values = find_missing_values(names)
    is_missing = np.array([name in missing_values for name in names], bool)
    _reject_invalid_labels(is_missing[codes], array, source_name, "is missing")
    return merge_equal_labels(names, codes)


def _decode_one_hot(rows: np.ndarray, source_name: str) -> np.ndarray:
    is_invalid = ((rows == 1).sum(axis=1) != 1) | ((rows == 0).sum(axis=1) != rows.shape[1] - 1)
    if is_invalid.any():
        raise InputError(
            f"{source_name}: the labels have {rows.shape[1]} columns, but row {is_invalid.argmax()} is not one-hot. "
            "Each image needs exactly one class."
        )
    return rows.argmax(axis=1)


def _reject_invalid_labels(is_invalid: np.ndarray, values: np.ndarray, source_name: str, reason: str) -> None:
    if is_invalid.any():
        first = int(is_invalid.argmax())
        raise InputError(f"{source_name}: the label of image {first} ('{values[first]}') {reason}.")


def find_missing_values(names: Collection[str]) -> set[str]:
    missing = {name for name in names if _MISSING_VALUE.fullmatch(name)}
    if all(name.isdecimal() or name in missing or _MISSING_NUMBER.fullmatch(name) for name in names):
        missing |= {name for name in names if not name.isdecimal()}
    return missing


def get_spelling_key(name: str, keep_case: bool = False) -> str:
    """Return the key shared by all spellings of a class: cat, CAT, ｃａｔ and Cat.; or great dane and Great_Dane."""
    folded = (
        unicodedata.normalize("NFKC", char) if unicodedata.east_asian_width(char) in "FH" else char for char in name
    )
    parts = _WORD_SEPARATOR.split(normalize_name("".join(folded)).removesuffix("."))
    return "".join(
        part if keep_case or _CASE_SENSITIVE_WORD.fullmatch(part.lower()) else part.lower() for part in parts
    )


def infer_class_names(labels: Labels) -> tuple[str, ...]:
    """Return the most frequent spelling of each class in `labels`."""
    counts = np.bincount(labels.codes, minlength=len(labels.names))
    # Ties prefer ASCII, then the shorter name, then lowercase.
    pairs = zip(counts.tolist(), labels.names, strict=True)
    ranked = sorted(pairs, key=lambda pair: (pair[0], pair[1].isascii(), -len(pair[1]), pair[1]))
    most_frequent = {get_spelling_key(name): (count, name) for count, name in ranked}
    # Case distinguishes Am from AM and Co from CO. A typo is rare, whereas two such classes have similar sizes.
    case_variants = {
        get_spelling_key(name, keep_case=True): name
        for count, name in ranked
        if _is_symbol(key := get_spelling_key(name)) and count >= max(3, most_frequent[key][0] / 5)
    }
    selected = {name for _, name in most_frequent.values()} | set(case_variants.values())
    return tuple(name for name in labels.names if name in selected)


def _is_symbol(key: str) -> bool:
    return sum(map(str.isalpha, key)) <= 2 and key not in _CASE_INSENSITIVE_WORDS


def format_spelling_notes(labels: Labels, classes: Sequence[str]) -> Iterator[str]:
    by_key = {get_spelling_key(name): name for name in classes}
    if merged := [f"{name!r} as {by_key[get_spelling_key(name)]!r}" for name in labels.names if name not in classes]:
        yield f"Alternative spellings of a class are merged: {_join_truncated(merged)}."
    if pairs := [f"{name!r} and {other!r}" for name in classes if (other := by_key[get_spelling_key(name)]) != name]:
        yield f"These are separate classes. To merge them, use identical spelling: {_join_truncated(pairs)}."


def match_classes(labels: Labels, classes: Sequence[str], source_name: str) -> np.ndarray:
    """Return each image's index in `classes`, matched by exact name or else by spelling key."""
    indices = {text: index for index, text in enumerate(classes)}
    for builtin_classes in (FASHION_CLASSES, CIFAR_CLASSES):
        # The files of these datasets contain class indices, whereas the built-in datasets have class names.
        if tuple(classes) == builtin_classes:
            indices |= {str(index): index for index in range(len(builtin_classes))}
        elif labels.names == builtin_classes:
            indices |= {text: indices[str(i)] for i, text in enumerate(builtin_classes) if str(i) in indices}
    indices_by_key: dict[str, list[int]] = {}
    for index, text in enumerate(classes):
        indices_by_key.setdefault(get_spelling_key(text), []).append(index)
    for text in labels.names:
        if len(matches := indices_by_key.get(get_spelling_key(text), [])) == 1:
            indices.setdefault(text, matches[0])
    used = [labels.names[code] for code in np.unique(labels.codes)]
    if unknown := [text for text in used if text not in indices]:
        raise InputError(
            f"{source_name} has classes that the training data lacks: {format_quoted_list(unknown)}. "
            f"Classes are matched by name, and the training classes are {format_quoted_list(classes)}."
        )
    return np.array([indices.get(text, -1) for text in labels.names], np.int32)[labels.codes]


def format_quoted_list(names: Sequence[str], max_count: int = 10) -> str:
    return _join_truncated([repr(name) for name in names], max_count)


def _join_truncated(texts: Sequence[str], max_count: int = 10) -> str:
    joined = ", ".join(texts[:max_count])
    return joined if len(texts) <= max_count else f"{joined} and {len(texts) - max_count:,} more"


def check_training_labels(labels: Labels, source: str, label_column: str | None) -> None:
    """Raise InputError if `labels` are many rare numbers or tag combinations.

    Pass the whole training split: valid class ids are also rare and sparse in a test set or a shard.
    """
    class_sizes = np.bincount(labels.codes, minlength=len(labels.names)).tolist()
    counts = {name: size for name, size in zip(labels.names, class_sizes, strict=True) if size}
    if len(counts) <= MAX_SMALL_CLASS_COUNT:
        return
    if label_column is None and (tags := find_tag_lists(counts)):
        raise InputError(
            f"{source}: labels such as {format_quoted_list(list(tags), 3)} are lists of tags. "
            "Each image needs exactly one class. If each label is one class, join its words with underscores."
        )
    values = _parse_numbers(counts)
    if not values or min(counts.values()) >= 3 or statistics.median(counts.values()) >= 5:
        return
    are_ids = label_column is not None or (min(values) in (0, 1) and len(values) >= 0.9 * max(values))
    if not are_ids or is_quantity(counts, label_column or ""):
        raise InputError(
            f"{source}: {describe_numbers(counts)} Most values have fewer than 5 images. Group them into ranges or, "
            f"if they are class ids, number them from 0 or name their column with {format_option('label_column')}."
        )


def is_quantity(labels: Collection[str], column_name: str, by_elimination: bool = False) -> bool:
    """Return whether the distinct `labels` are fractions, or many integers in a column such as `age`.

    If the column was chosen `by_elimination`, many integers count under any name but that of a class or an id.
    """
    values = _parse_numbers(labels)
    if len(values) > 2 and not all(value.is_integer() for value in values):
        return True
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name).lower()
    is_score = _QUANTITY_NAME.search(name) is not None or (by_elimination and not _CLASS_NAME.search(name))
    return len(values) > MAX_SMALL_CLASS_COUNT and is_score


def describe_numbers(counts: Mapping[str, int]) -> str:
    return (
        f"the labels are {len(counts):,} distinct numbers in {sum(counts.values()):,} rows "
        f"({format_quoted_list(list(counts), 3)}), which indicates a numeric score. Regression is not supported."
    )


def find_tag_lists(labels: Collection[str]) -> dict[str, list[str]]:
    """Return the tags of each label that has several, if the distinct `labels` combine a shared vocabulary freely."""
    for delimiter in _TAG_DELIMITERS:
        tags = {label: list(filter(None, delimiter.split(label))) for label in labels}
        lists = {label: items for label, items in tags.items() if len(set(items)) > 1}
        vocabulary = {tag for items in lists.values() for tag in items}
        if lists and len(vocabulary) <= len(labels) and _has_free_combinations(lists.values(), set(labels)):
            return lists
    return {}


def _has_free_combinations(lists: Collection[list[str]], labels: set[str]) -> bool:
    """Distinguish tags from class names that share words ("sandy loam", "clay loam") and from grades (3+4, 4+3)."""
    pairs = {tuple(tags) for tags in lists if len(tags) == 2 and not "".join(tags).isdecimal()}
    sets = set(map(frozenset, lists))
    extension_count = sum(tags <= labels or any(tags - {tag} in sets for tag in tags) for tags in sets)
    return any(pair[::-1] in pairs for pair in pairs) or (len(sets) >= 4 and extension_count * 2 > len(sets))


def _parse_numbers(labels: Collection[str]) -> list[float]:
    """Return the numeric labels' values, or an empty list if over 10% of `labels` are not numbers."""
    texts = (re.sub("[.,]", "", label) if _GROUPED_INTEGER.fullmatch(label) else label for label in labels)
    matches = (_NUMBER.fullmatch(text) for text in texts if len(text) < 100)
    values = [float(match[1].replace(",", ".")) for match in matches if match]
    return values if len(values) >= 0.9 * len(labels) else []
