"""Infer which directories are wrappers, splits and classes, and which image files are segmentation masks."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from ensemble.data.labels import format_quoted_list, get_spelling_key
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, open_file
from ensemble.data.readers.raw_dataset import infer_split_from_name, is_split_name
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

IMAGE_WORD = re.compile(r"(?<![a-z])(jpeg)?(images?|imgs?)(?![a-z])")
_SHARD_DIRECTORY = re.compile(r"(.*[ _-])?(part|batch|shard|chunk|fold|images)[ _-]?\d+", re.IGNORECASE)
# These two patterns match the lowercase letters of a name.
_UNLABELED_NAME = re.compile(r"(not?|un|non|without|to)(label(s|l?ed)?|annotated|tagged)(images?|imgs?|data)?")
_LABELED_NAME = re.compile(r"(with|has)?label(s|l?ed)?")

_ANNOTATION_WORD = re.compile(r"(?<![a-z])(annotations?|masks?|labels|segmentation[a-z]*|trimaps)(?![a-z])")
_MARKER = r"(?P<marker>(?:seg)?masks?|seg|segmentation|gt|ground[ _-]?truth|labels?|annotations?|trimap)"
_HAS_MARKER = re.compile(_MARKER)
_MASK_STEMS = (
    re.compile(rf"(?P<stem>.+?)(?:[ ._-]+|(?<=[\d)])){_MARKER}(?:[ ._-]*\d+)?"),
    re.compile(rf"{_MARKER}(?:[ ._-]+|(?=\d))(?P<stem>.+)"),
)
# These words also describe photographs, as in anna_mask.jpg, wine_label.jpg and mustang_gt.jpg.
_AMBIGUOUS_WORDS = ("mask", "masks", "label", "labels", "gt")
_SEPARATORS = " ._-"
_LAST_WORD = re.compile(r"[ ._-]+[^\W\d_]+$")
_MIN_PAIR_COUNT = 3
_SAMPLE_SIZE = 5
_MAX_MASK_COLORS = 16
_MIN_UNIFORM_FRACTION = 0.85


@dataclass(frozen=True)
class DirectoryLayout:
    root: DirectoryNode  # the first directory below any wrapper directories
    splits: list[tuple[str | None, DirectoryNode]]  # a source without splits has one entry, with the name None
    unused: list[DirectoryNode] = field(default_factory=list)

    @property
    def has_splits(self) -> bool:
        return self.splits[0][0] is not None


def infer_layout(directory: DirectoryNode, prefer_classes: bool = False) -> DirectoryLayout:
    """Find the splits of `directory`. With `prefer_classes`, a subdirectory that could be a split is a class."""
    children, unsplit = _list_content_directories(directory), DirectoryLayout(directory, [(None, directory)])
    if _is_wrapper_directory(directory, children):
        layout = infer_layout(children[0], prefer_classes)
        return layout if layout.has_splits or _list_content_directories(children[0]) else unsplit
    splits = [(split, child) for child in children if (split := infer_split_from_name(child.name))]
    others = [child for child in children if not infer_split_from_name(child.name)]
    labeled = [child for _, child in splits if _has_class_directories(child)]
    held_out = [
        child for split, child in splits if split != "train" and (is_split_name(child.name) or child in labeled)
    ]
    if held_out and len(held_out) == len(splits) and not prefer_classes and _can_be_training_split(others):
        remaining = [child for child in directory.subdirectories if child not in held_out]
        return DirectoryLayout(directory, [("train", replace(directory, subdirectories=remaining)), *splits])
    # bus/, train/ and test_tube/ are classes. Splits contain classes or outnumber the other subdirectories.
    if len({split for split, _ in splits}) > 1 and (len(others) < len(splits) or labeled):
        return DirectoryLayout(directory, [*splits], others)
    if labeled and not others:
        return DirectoryLayout(directory, [*splits])
    if labeled and not prefer_classes:
        raise InputError(
            f"{directory.path} contains {format_quoted_list([child.name for child in others])} and "
            f"{labeled[0].name!r}, which may be a split or a class. If it is a split, pass "
            f"{format_option('data', labeled[0].path)}; if it is a class, {format_option('labels_from', 'folders')}."
        )
    layouts = {child: layout for child in children if (layout := infer_layout(child, True)).has_splits}
    datasets = [layout for layout in layouts.values() if any(_has_class_directories(node) for _, node in layout.splits)]
    if len(datasets) == 1:
        unused = [child for child in children if datasets[0].root not in child.walk()]
        return replace(datasets[0], unused=datasets[0].unused + unused)
    if datasets and not prefer_classes:
        choices = " or ".join(format_option("data", layout.root.path) for layout in datasets[:3])
        raise InputError(f"{directory.path} contains several datasets, each with splits. Choose one with {choices}.")
    return _transpose_class_splits(directory, layouts) if layouts and len(layouts) == len(children) else unsplit


def find_class_directories(
    directory: DirectoryNode, known_classes: Collection[str], prefer_classes: bool
) -> tuple[DirectoryNode, list[DirectoryNode]]:
    """Return the parent of a split's class directories, and those directories, if any.

    A single subdirectory is a wrapper, unless its name is in `known_classes`.
    """
    known_keys = set(map(get_spelling_key, known_classes))
    children = _list_content_directories(directory)
    while len(children) == 1 and get_spelling_key(children[0].name) not in known_keys:
        if not _is_wrapper_directory(directory, children):
            return directory, []
        directory, children = children[0], _list_content_directories(children[0])
    if prefer_classes or known_classes:
        return directory, children
    if all(_SHARD_DIRECTORY.fullmatch(child.name) for child in children):
        return directory, []
    contents = {child: sorted(node.name for node in _list_content_directories(child)) for child in children}
    names = {child.name for child in children}
    children = [  # an archive that was extracted twice contains a nested copy of the classes
        child
        for child, child_names in contents.items()
        if len(child_names) < 2 or {*child_names, child.name} != names or child.name in child_names
    ]
    nested = [child for child in children if len(contents[child]) > len(children) and not child.images]
    is_grid = bool(nested) and all(contents[child] == contents[nested[0]] for child in children)
    if is_grid or (nested and sum(map(bool, contents.values())) == 1):
        raise InputError(
            f"The classes of {directory.path} may be {format_quoted_list(contents[nested[0]], 3)} in "
            f"{nested[0].name!r}, or {format_quoted_list([child.name for child in children], 3)}. For the former, pass "
            f"{format_option('data', nested[0].path)}; for the latter, {format_option('labels_from', 'folders')}."
        )
    return directory, children


def find_unlabeled_directories(directories: list[DirectoryNode], known_classes: tuple[str, ...]) -> list[DirectoryNode]:
    """Return those named like no_label. Beside with_label or in `known_classes`, such a directory is a class."""
    names = {directory: re.sub(r"[\W\d_]+", "", directory.name.lower()) for directory in directories}
    if any(map(_LABELED_NAME.fullmatch, names.values())):
        return []
    known_keys = set(map(get_spelling_key, known_classes))
    matches = [directory for directory, name in names.items() if _UNLABELED_NAME.fullmatch(name)]
    return [directory for directory in matches if get_spelling_key(directory.name) not in known_keys]


def can_be_class(directory: DirectoryNode) -> bool:
    return not IMAGE_WORD.search(directory.name.lower()) and not infer_split_from_name(directory.name)


def _list_content_directories(directory: DirectoryNode) -> list[DirectoryNode]:
    """Return the subdirectories with images. If images/ has several subdirectories, return only it and the splits."""
    children = directory.list_image_subdirectories()
    candidates = [child for child in children if IMAGE_WORD.fullmatch(child.name.lower())]
    if image_directories := [child for child in candidates if len(child.list_image_subdirectories()) > 1]:
        return image_directories + [child for child in children if is_split_name(child.name)]
    return children


def _can_be_training_split(siblings: list[DirectoryNode]) -> bool:
    """Return whether the `siblings` of a test split form a dataset. A single control/ beside test/ is a class."""
    return len(siblings) > 1 or any(not can_be_class(node) or _has_class_directories(node) for node in siblings)


def _is_wrapper_directory(directory: DirectoryNode, children: list[DirectoryNode]) -> bool:
    """Return whether `directory` only wraps one child. It may also contain a few images, such as a preview."""
    return len(children) == 1 and (not directory.images or len(directory.images) < len(children[0].list_images()))


def _has_class_directories(directory: DirectoryNode) -> bool:
    children = _list_content_directories(directory)
    return _has_class_directories(children[0]) if _is_wrapper_directory(directory, children) else len(children) > 1


def _transpose_class_splits(root: DirectoryNode, layouts: dict[DirectoryNode, DirectoryLayout]) -> DirectoryLayout:
    """Convert cat/train and cat/test to train/cat and test/cat."""
    splits: dict[str | None, DirectoryNode] = {}
    for class_directory, layout in layouts.items():
        for split, directory in layout.splits:
            split_directory = splits.setdefault(split, DirectoryNode(root.path, directory.name))
            split_directory.subdirectories.append(replace(directory, name=class_directory.name))
    return DirectoryLayout(root, list(splits.items()), [node for layout in layouts.values() for node in layout.unused])


def remove_masks(root: DirectoryNode) -> tuple[list[DirectoryNode], list[str]]:
    """Remove all masks from `root`. Return the removed directories and the paths of the other removed files."""
    directories = remove_annotation_directories(root, _is_annotation_directory)
    return directories, _remove_mask_files(root) + _remove_paired_masks(root)


def remove_annotation_directories(
    root: DirectoryNode, is_annotation: Callable[[DirectoryNode, Sequence[str]], bool]
) -> list[DirectoryNode]:
    """Remove the images of directories such as masks/ beside images/ from `root`, and return those directories."""
    removed = []
    for parent in root.walk():
        image_names = [name for node in parent.subdirectories if IMAGE_WORD.search(name := node.name.lower())]
        for directory in parent.subdirectories if image_names else []:
            if not _ANNOTATION_WORD.search(name := directory.name.lower()) or IMAGE_WORD.search(name):
                continue
            if is_annotation(directory, image_names):
                removed += [replace(node) for node in directory.walk() if node.images]
                for node in directory.walk():
                    node.images = []  # its tables are still read
    return removed


def _remove_mask_files(root: DirectoryNode) -> list[str]:
    """Remove files such as NAME_mask.png beside NAME.jpg from `root`, and return their paths."""
    removed: list[str] = []
    for directory in root.walk():
        masks = {
            path
            for marker, paths in _group_by_marker(directory.images).items()
            if marker not in _AMBIGUOUS_WORDS or _has_mask_content(paths)
            for path in paths
        }
        directory.images = [path for path in directory.images if path not in masks]
        removed += sorted(masks)
    return removed


def _remove_paired_masks(root: DirectoryNode) -> list[str]:
    """Remove each family of masks that pairs by name with images that are not masks, and return the removed paths.

    A family is the files of one directory with the same extension and last word, as in cat/*_lesion.bmp.
    """
    directories = {node.path: node for node in root.walk() if node.images}
    families: dict[str, dict[tuple[str, str], dict[str, str]]] = {path: {} for path in directories}
    for directory in directories.values():
        for path in directory.images:
            stem, _, extension = get_basename(path).rpartition(".")
            word = match[0] if stem[-1:].isalpha() and (match := _LAST_WORD.search(stem)) else ""
            families[directory.path].setdefault((word, extension), {})[stem] = path
    removed: set[str] = set()
    for path, directory in directories.items():
        related = [
            family for other in _list_related_directories(path, root) for family in families.get(other, {}).values()
        ]
        images_by_stem: dict[str, list[str]] = {}
        for family in related if len(related) > 1 else ():
            for stem, image in family.items():
                images_by_stem.setdefault(stem, []).append(image)
        for (word, _), family in families[path].items() if images_by_stem else ():
            paired = {
                mask: image
                for stem, mask in family.items()
                for image in (*images_by_stem[stem], *images_by_stem.get(stem.removesuffix(word), ()))
                if image != mask
            }
            is_paired = len(paired) >= max(_MIN_PAIR_COUNT, 0.9 * len(family))
            if is_paired and _has_mask_content(list(paired)) and not _has_mask_content(list(paired.values())):
                removed.update(family.values())
        directory.images = [image for image in directory.images if image not in removed]
    emptied = {path for path, directory in directories.items() if not directory.has_images()}
    for parent in root.walk() if emptied else ():  # an empty directory would be reported as an empty class
        parent.subdirectories = [
            child
            for child in parent.subdirectories
            if child.has_images() or child.list_other_files() or emptied.isdisjoint(node.path for node in child.walk())
        ]
    return sorted(removed)


def _list_related_directories(path: str, root: DirectoryNode) -> Iterator[str]:
    """Yield `path`, and `path` without one component or its last word: cat for cat/masks, masks/cat and cat_GT.

    Unrelated classes such as photo/ and sketch/ may number their files alike, so they are never paired.
    """
    yield path
    parts = path.split(os.sep)  # noqa: PTH206
    for index in range(root.path.count(os.sep) + 1, len(parts)):
        for replacement in ([], [_LAST_WORD.sub("", parts[index])]):
            if replacement != [parts[index]]:
                yield os.sep.join([*parts[:index], *replacement, *parts[index + 1 :]])  # noqa: PTH118


def _is_annotation_directory(directory: DirectoryNode, image_names: Sequence[str]) -> bool:
    name = directory.name.lower()
    if any(word not in _AMBIGUOUS_WORDS for word in _ANNOTATION_WORD.findall(name)):
        return True
    qualifier = _ANNOTATION_WORD.sub("", name).strip(_SEPARATORS)
    is_paired = not qualifier or is_split_name(qualifier)
    if is_paired and qualifier in map(_remove_image_word, image_names):
        return True
    return _has_mask_content(directory.list_images())


def _remove_image_word(name: str) -> str:
    return IMAGE_WORD.sub("", name).strip(_SEPARATORS)


def _group_by_marker(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return the paths whose stem is another file's stem plus a marker such as "mask", by marker."""
    stems = {path: get_basename(path).rpartition(".")[0].lower() for path in paths}
    marked = {path: stem for path, stem in stems.items() if _HAS_MARKER.search(stem)}
    image_stems = {*stems.values(), *map(_remove_image_word, stems.values())} if marked else set()
    groups: dict[str, list[str]] = {}
    for path, stem in marked.items():
        for pattern in _MASK_STEMS:
            if (match := pattern.fullmatch(stem)) and match["stem"] in image_stems:
                groups.setdefault(match["marker"], []).append(path)
                break
    return groups


def _has_mask_content(paths: Sequence[str]) -> bool:
    """Return whether most of an evenly spaced sample of `paths` are masks."""
    sample = paths[:: max(1, len(paths) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]
    return sum(map(_is_mask_image, sample)) * 2 > len(sample)


def _is_mask_image(path: str) -> bool:
    """Return whether the image consists of uniform regions, apart from JPEG artifacts and antialiased edges."""
    try:
        with open_file(path) as file, Image.open(file) as image:
            pixels = np.asarray(image.resize((min(image.width, 128), min(image.height, 128)), Image.Resampling.NEAREST))
    except (InputError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False  # the decoder reports the corrupt file later
    pixels = np.atleast_3d(pixels)
    if len(np.unique(pixels.reshape(-1, pixels.shape[2]), axis=0)) <= _MAX_MASK_COLORS:
        return True
    is_uniform = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
    is_saturated = ((pixels < 32) | (pixels > 223)).all(axis=2) & (pixels.dtype == np.uint8)
    return bool(max(is_uniform.mean(), is_saturated.mean()) >= _MIN_UNIFORM_FRACTION)
