"""The JSON description beside an export: a digest that identifies the model, and standalone usage code."""

import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ensemble.checkpoint.files import write_atomically
from ensemble.data import PreprocessingConfig
from ensemble.data.preprocessing import decode
from ensemble.data.preprocessing.scale import Scale

_REQUIRED_KEYS = {"run", "step", "format", "classes", "preparation"}
_SAVEDMODEL_ENTRIES = {"assets", "variables", "saved_model.pb", "fingerprint.pb"}

# Per format: the imports, and the lines that compute `classes` and `probabilities` from `path` and `images`.
_FROM_ZIP = 'classes = json.loads(zipfile.ZipFile(path).read("classes.json"))'
_RUNTIMES = {
    "keras": (
        "import json, zipfile, keras, numpy as np",
        _FROM_ZIP,
        "probabilities = keras.saving.load_model(path)(images)",
    ),
    "savedmodel": (
        "import json, numpy as np, tensorflow as tf",
        'classes = json.load(open(path + "/assets.extra/classes.json"))',
        "model = tf.saved_model.load(path)",
        "probabilities = model.serve(images)",
    ),
    "litert": (
        "import json, zipfile, numpy as np\nfrom ai_edge_litert.interpreter import Interpreter",
        _FROM_ZIP,
        "(probabilities,) = Interpreter(path).get_signature_runner()(images=images).values()",
    ),
    "onnx": (
        "import json, numpy as np, onnxruntime",
        "model = onnxruntime.InferenceSession(path)",
        'classes = json.loads(model.get_modelmeta().custom_metadata_map["classes"])',
        '(probabilities,) = model.run(None, {"images": images})',
    ),
}

# These sections mirror `data.preprocessing.decode`. Tests compare the pixels of both for every file type.
_OPEN = """\
if file.lower().endswith((".heic", ".heif", ".hif")):
    import pillow_heif
    pillow_heif.register_heif_opener()
original = Image.open(file)"""
_SEEK_PAGE = """\
if original.format == "TIFF":
    with Image.open(file) as pages:
        original.seek(find_image_page(pages))"""
_ORIENT = """\
tiles, profile, box, orientation = original.tile, original.info.get("icc_profile"), None, 1
draft = original.format in ("JPEG", "MPO") and original.draft(None, ({detail}, {detail}))
photo = original.copy()
with contextlib.suppress(Exception):  # malformed EXIF
    orientation = range(9).index(original.getexif().get(274, 1))
    ImageOps.exif_transpose(photo, in_place=True)
original.close()
if draft:
    width, height = draft[1][2:][:: -1 if orientation >= 5 else 1]
    left = (photo.width - width) * (orientation in (2, 3, 6, 7))
    top = (photo.height - height) * (orientation in (3, 4, 7, 8))
    box = left, top, left + width, top + height"""
_REDUCE_BIT_DEPTH = """\
if photo.mode[0] in "IF":
    values = np.asarray(photo)
    if values.max() > 255 or ({is_16_bit}):
        values = values // 256
    elif photo.mode == "F":
        values = np.rint(values * 255 if values.max() <= 1 else values)
    photo = Image.fromarray(values.astype(np.uint8))"""
_READ_VALUES = """\
values = np.asarray(photo) if photo.mode[0] in "IF" else None
alpha = [np.asarray(photo)[..., 3]] if photo.mode == "RGBA" else []
arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles] or [("",)]
layout = str(arguments[0][0])
if arguments[0] == ("RGB", 65535):  # 16-bit PPM
    values = np.fromfile(file, ">u2", 3 * photo.height * photo.width, offset=tiles[0].offset)
    values = values.reshape(photo.height, photo.width, 3)
elif photo.mode in ("RGB", "RGBA") and layout[-4:] in (";16B", ";16L", ";16N"):
    # Pillow keeps the upper byte of 16-bit color. With the opposite byte order, it keeps the lower.
    is_gray, byte_order = layout.startswith("LA"), "L" if layout[-1] == "B" else "B"
    with Image.open(file) as lower:
        lower.seek(original.tell())
        lower.tile = [
            tile._replace(args=("RGBA" if is_gray else first[:-1] + byte_order, *rest))
            for tile, (first, *rest) in zip(tiles, arguments)
        ]
        low_bytes = np.asarray(ImageOps.exif_transpose(lower))[..., [1] if is_gray else [0, 1, 2]]
    values = np.asarray(photo)[..., :3].astype(np.uint16) << 8 | low_bytes"""
_FROM_VALUES = "photo = Image.fromarray(np.dstack([np.rint(values).clip(0, 255).astype(np.uint8), *alpha]).squeeze())"
_CONVERT_COLORS = """\
mode = "CMYK" if photo.mode == "CMYK" else "L" if Image.getmodebase(photo.mode) == "L" else "RGB"
if is_alpha_data(photo):
    photo = photo.convert(mode)
if profile and (transform := build_srgb_transform(profile, mode)):
    rgba = photo.convert("RGBA") if photo.has_transparency_data else None
    photo = apply_transform((rgba or photo).convert(mode), transform)
    if rgba:
        photo.putalpha(rgba.getchannel("A"))"""
_COMPOSITE = """\
if photo.has_transparency_data:
    photo = photo.convert("RGBA")
    alpha = np.asarray(photo.getchannel("A"))
    is_light = alpha.any() and np.average(np.asarray(photo.convert("L")), weights=alpha) > 127
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "black" if is_light else "white"), photo)"""


def get_description_path(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.name}.json")


def write_description(model_path: Path, description: dict[str, Any]) -> Path:
    content = description | {"sha256": _compute_digest(model_path)}
    write_atomically(get_description_path(model_path), json.dumps(content, indent=1).encode())
    return get_description_path(model_path)


def read_description(path: Path) -> dict[str, Any]:
    """Return an empty dict if `path` is missing or is not an export description."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and content.keys() >= _REQUIRED_KEYS else {}


def is_unchanged_export(model_path: Path) -> bool:
    """Return whether the model matches its description. Descriptions from earlier versions have no digest."""
    description = read_description(get_description_path(model_path))
    if "sha256" in description:
        return bool(description["sha256"] == _compute_digest(model_path))
    if model_path.is_dir():
        return bool(description) and {entry.name for entry in model_path.iterdir()} <= _SAVEDMODEL_ENTRIES
    return bool(description)


def _compute_digest(model_path: Path) -> str:
    """Return the SHA-256 of a file, or of a directory's files sorted by path."""
    digest = hashlib.sha256()
    for path in sorted(model_path.rglob("*")) if model_path.is_dir() else [model_path]:
        if path.is_file():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def generate_usage_code(model_path: Path, format: str, preprocessing: PreprocessingConfig) -> list[str]:
    imports, *inference = _RUNTIMES[format]
    functions: tuple[Callable[..., object], ...]
    functions = decode.find_image_page, decode.build_srgb_transform, decode.apply_transform, decode.is_alpha_data
    sections = [
        imports,
        "import contextlib, io\nfrom PIL import Image, ImageCms, ImageOps, TiffImagePlugin\n",
        *([] if preprocessing.has_legacy_decoder else map(inspect.getsource, functions)),
        f"path = {model_path.as_posix()!r}",
        *_generate_decoding(preprocessing),
        *([] if preprocessing.has_legacy_decoder else [_CONVERT_COLORS]),
        _COMPOSITE,
        *_generate_resizing(preprocessing),
        *inference,
        "print(classes[np.argmax(probabilities)])",
    ]
    return "\n".join(sections).split("\n")


def _generate_decoding(preprocessing: PreprocessingConfig) -> list[str]:
    """Return code that defines `photo` (upright, 8-bit), `profile` and `box`."""
    scale, is_legacy = preprocessing.scale, preprocessing.has_legacy_decoder
    decoding = [_OPEN, *([] if is_legacy else [_SEEK_PAGE]), _ORIENT.format(detail=preprocessing.min_decode_side)]
    if scale is None:
        is_16_bit = "False" if is_legacy else 'photo.mode != "F" and getattr(original, "tag_v2", {}).get(258) != (32,)'
        return ['file = "photo.jpg"', *decoding, _REDUCE_BIT_DEPTH.format(is_16_bit=is_16_bit)]
    selection = f'file = "image.npy"  # one image with values of {scale}, as in training'
    loading = "values, profile, box, alpha = np.load(file), None, None, []"
    if scale.standardised:  # `predict` rejects image files
        return [selection, loading, _generate_scaling(scale), _FROM_VALUES]
    return [
        f"{selection}, or an image file",
        f'if file.endswith(".npy"):\n    {loading}\nelse:',
        textwrap.indent("\n".join([*decoding, _READ_VALUES]), "    "),
        "if values is not None:",
        textwrap.indent(f"{_generate_scaling(scale)}\n{_FROM_VALUES}", "    "),
    ]


def _generate_scaling(scale: Scale) -> str:
    """Return code that maps `values` to 0..255, with the exceptions of `scale.for_values`."""
    scaled = f"(values - {float(scale.black)}) * {255 / scale.span}"
    if scale.bit_depth:
        scaled = f"values // {2 ** (scale.bit_depth - 8)}"
    if scale.standardised:
        return f"values = {scaled}"
    if scale.white == 1:
        return f"values = values if values.dtype == np.uint8 or values.max() >= 8 else {scaled}"
    if scale.white >= 255:
        return (
            'if values.dtype.kind == "f" and -0.001 <= values.min() <= values.max() <= 1.001:\n'
            f"    values = values * 255\nelif values.dtype != np.uint8:\n    values = {scaled}"
        )
    return f"values = values if values.dtype == np.uint8 else {scaled}"


def _generate_resizing(preprocessing: PreprocessingConfig) -> list[str]:
    height, width, channels = preprocessing.shape
    lines = [f'photo = photo.convert("{"L" if channels == 1 else "RGB"}")']
    if preprocessing.handwriting:
        side = f"round(max(photo.size) / {preprocessing.ink_share:.3f})"
        lines += [
            "photo = ImageOps.autocontrast(ImageOps.invert(photo) if np.median(photo) > 127 else photo)",
            "photo = photo.point(lambda value: value * (value > 100))  # white strokes on black",
            "photo = photo.crop(photo.getbbox())",
            f"margins = [({side} - side) // 2 for side in photo.size]",
            "photo = ImageOps.expand(photo, tuple(margins))",
        ]
    box = "" if preprocessing.handwriting or preprocessing.decoder_version == 1 else ", box"
    return [
        *lines,
        f"photo = photo.resize(({width}, {height}), Image.Resampling.BILINEAR{box})",
        f"images = np.asarray(photo, np.float32).reshape(1, {height}, {width}, {channels})",
    ]
