"""Decode one image. Training and prediction use the same functions.

Exported usage code contains the source of `build_srgb_transform`, `apply_transform`, `is_alpha_data` and
`find_image_page`, so these may use only `io`, `contextlib`, NumPy and Pillow.
"""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, TiffImagePlugin

from ensemble.data.image_sources import ImageContent
from ensemble.data.preprocessing.config import ImageShape
from ensemble.data.preprocessing.scale import Scale, resolve_file_scale

# Listing the formats prevents Pillow from passing a disguised PostScript file to Ghostscript.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
)
MAX_PIXELS = 179_000_000  # Pillow's limit, which it does not apply to HEIC files
# Pillow keeps the upper byte of 16-bit color. With the opposite byte order, it keeps the lower byte.
_SWAPPED_RAW_MODES = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
_METADATA_KEYS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})

Box = tuple[float, float, float, float]  # left, top, right, bottom

# Malformed metadata is ignored, and Pillow's warning does not name the file.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, is corrupt, or does not describe `mode`."""
    # LittleCMS's optimized transform for grayscale is inaccurate in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.uint8(np.indices((16, 16, 16)).T.reshape(64, 64, 3) * 17)).convert(mode)
    error = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max()
    return transform if error > 2 else None


def apply_transform(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    if image.mode == "L":
        return image.point(transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))).convert("L").tobytes())
    return transform.apply(image)


def is_alpha_data(image: Image.Image) -> bool:
    """Return whether the alpha channel holds data, such as depth, instead of transparency."""
    if image.mode not in ("LA", "RGBA") or (alpha := np.asarray(image.getchannel("A"))).min() >= 240:
        return False
    colors = np.asarray(image.convert("RGBX")).view(np.uint32)[..., 0] | np.frombuffer(b"\0\0\0\xff", np.uint32)
    visible, hidden = colors[alpha > 0], colors[alpha == 0]
    if np.ptp(visible if visible.size else hidden) == 0:  # one color: the alpha channel is the drawing
        return False
    if alpha.max() < 64:
        return True
    if np.bincount(alpha[alpha > 0])[64:].max() > 0.5 * visible.size:  # uniform opacity, with or without a background
        return False
    if hidden.size >= 0.05 * alpha.size and np.ptp(hidden) == 0:  # a cleared background
        return False
    return bool((alpha >= 240).sum() < 0.1 * visible.size or ((alpha >= 16) & (alpha < 240)).mean() > 0.5)


def find_image_page(image: TiffImagePlugin.TiffImageFile) -> int:
    """Return the index of the only page that is not a thumbnail or mask. Raise ValueError if there are several."""
    sizes = {}
    for index in range(image.n_frames):
        with contextlib.suppress(Exception):  # the tags are loaded even if Pillow cannot decode the page
            image.seek(index)
        tags = image.tag_v2
        if 256 in tags and 257 in tags and not tags.get(254, 0) & 0b101:  # width, height, NewSubfileType
            sizes[index] = tags[256], tags[257]
    width, height = max(sizes.values(), default=(0, 0))
    # Many writers do not flag a thumbnail, so a downscaled page with the same aspect ratio counts as one.
    pages = [i for i, (w, h) in sizes.items() if w > 0.75 * width or abs(w * height - h * width) > max(width, height)]
    if len(pages) > 1:
        raise ValueError(f"it is a TIFF with {len(pages)} pages; save one page, or up to 3 as RGB channels, per file")
    return pages[0] if pages else 0


_get_srgb_transform = functools.lru_cache(maxsize=32)(build_srgb_transform)


@dataclass(frozen=True, eq=False)
class DecodedImage:
    image: Image.Image  # upright, in any mode
    short_side: int  # before any reduction of scale
    high_depth_values: np.ndarray | None = None  # the values of an image of more than 8 bits, height × width × 1 or 3
    box: Box | None = None  # of a JPEG decoded at a reduced scale, whose last pixels may extend past the image


def decode_image(content: ImageContent, min_side: int, *, legacy: bool = False) -> DecodedImage:
    """Decode `content`. A large JPEG is decoded at a reduced scale, with at least `min_side` pixels per side."""
    with _open_checked(content) as image:
        if not legacy:
            _seek_image_page(image, content)
        side, tiles = min(image.size), image.tile
        if image.format in ("JPEG", "MPO"):
            drafted, orientation = image.draft(None, (min_side, min_side)), _read_orientation(image)
            _load_upright(image)
            return DecodedImage(image, side, box=drafted and _transpose_box(drafted[1], orientation, image.size))
        _load_upright(image)
        if image.mode.startswith(("I", "F")):
            return DecodedImage(image, side, np.asarray(image)[..., None])
        values = _read_16_bit_color(content, image, tiles) if image.mode in ("RGB", "RGBA") else None
        return DecodedImage(image, side, values)


def read_header(content: ImageContent) -> tuple[tuple[int, int], bool]:
    """Return the upright (height, width) and whether the mode supports color, without decoding pixels."""
    with _open_checked(content) as image:
        _seek_image_page(image, content)
        is_transposed = "exif" in image.info and _read_orientation(image) >= 5
        size = (image.width, image.height) if is_transposed else (image.height, image.width)
        return size, Image.getmodebase(image.mode) != "L"


def _seek_image_page(image: Image.Image, content: ImageContent) -> None:
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
        # Seeking leaves the metadata of other pages in `info`, so the search uses a second handle.
        with TiffImagePlugin.TiffImageFile(io.BytesIO(content) if isinstance(content, bytes) else content) as pages:
            image.seek(find_image_page(pages))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")


def _has_metadata(image: Image.Image) -> bool:
    """Return False for a JPEG or a loaded PNG that has no EXIF or XMP block to parse."""
    return image.format not in ("JPEG", "PNG") or not _METADATA_KEYS.isdisjoint(image.info)


def _read_orientation(image: Image.Image) -> int:
    if _has_metadata(image):
        with contextlib.suppress(Exception):  # malformed EXIF
            return range(9).index(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _transpose_box(box: Box, orientation: int, size: tuple[int, int]) -> Box:
    """Map `box`, anchored at the stored image's top left corner, to the upright image of `size`."""
    width, height = (box[3], box[2]) if orientation >= 5 else box[2:]
    left = size[0] - width if orientation in (2, 3, 6, 7) else 0
    top = size[1] - height if orientation in (3, 4, 7, 8) else 0
    return left, top, left + width, top + height


@contextlib.contextmanager
def _open_checked(content: ImageContent) -> Iterator[ImageFile.ImageFile]:
    """Open an image. Convert every decoding error, but no I/O error, to ValueError."""
    try:
        with _open_image(content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except MemoryError:
        raise
    except Exception as error:  # decoders report corruption with exceptions of any type
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(str(error).strip().rstrip(".") or "it is corrupt") from error


def _open_image(content: ImageContent) -> ImageFile.ImageFile:
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=PILLOW_FORMATS)
    data = _read_bytes(content)
    if data.startswith(b"\xff\xd8") and (offset := data.find(b"Exif\0\0")) > 0:
        # Pillow rejects a JPEG with certain EXIF errors, so the EXIF marker is masked while the file is opened.
        image = _open_image(data.replace(b"Exif\0\0", b"exif\0\0"))
        image.info["exif"] = data[offset : offset - 2 + int.from_bytes(data[offset - 2 : offset])]
        return image
    from pillow_heif import HeifImageFile

    try:
        return HeifImageFile(io.BytesIO(data))
    except SyntaxError:
        raise ValueError("it is corrupt or not an image" if data else "it is empty") from None


def read_tail(content: ImageContent, count: int = 1 << 14) -> bytes:
    if isinstance(content, bytes):
        return content[-count:]
    with Path(content).open("rb") as file:
        file.seek(max(0, Path(content).stat().st_size - count))
        return file.read()


def _read_bytes(content: ImageContent) -> bytes:
    if isinstance(content, bytes):
        return content
    with Path(content).open("rb") as file:
        return file.read(min(Path(content).stat().st_size, 6 * MAX_PIXELS))


def _load_upright(image: Image.Image) -> None:
    image.load()
    if _has_metadata(image):
        with contextlib.suppress(Exception):  # malformed EXIF; an orientation that could be read has been applied
            ImageOps.exif_transpose(image, in_place=True)


def _read_16_bit_color(content: ImageContent, upper: Image.Image, tiles: list[ImageFile._Tile]) -> np.ndarray | None:
    """Return the values of a 16-bit color image, or None for an 8-bit one.

    PRIVATE PILLOW API, used only here: the tile descriptors and their raw modes. No public call returns 16-bit color.
    """
    if not tiles or upper.format not in ("PNG", "TIFF", "PPM"):
        return None
    if tiles[0].codec_name == "ppm" and tiles[0].args == ("RGB", 65535):
        values = np.frombuffer(_read_bytes(content), ">u2", 3 * upper.height * upper.width, tiles[0].offset)
        return values.reshape(upper.height, upper.width, 3)
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
    raw_mode = str(arguments[0][0])
    if raw_mode[-4:] not in _SWAPPED_RAW_MODES:
        return None
    is_gray = raw_mode.startswith("LA")  # its four bytes are read as RGBA, with the lower gray byte in channel 1
    with _open_image(content) as lower:
        lower.seek(upper.tell())
        lower.tile = [
            tile._replace(args=("RGBA" if is_gray else str(old)[:-4] + _SWAPPED_RAW_MODES[raw_mode[-4:]], *rest))
            for tile, (old, *rest) in zip(tiles, arguments, strict=True)
        ]
        _load_upright(lower)
        return np.asarray(upper)[..., :3].astype(np.uint16) << 8 | np.asarray(lower)[..., [1] if is_gray else [0, 1, 2]]


def convert_to_8_bit(decoded: DecodedImage, scale: Scale | None, *, legacy: bool = False) -> Image.Image:
    """Return an opaque image in mode L or RGB. Raise ValueError if its values do not fit `scale`."""
    image = _reduce_bit_depth(decoded, scale, legacy)
    return _flatten_alpha(image) if legacy else _convert_to_opaque_srgb(image, decoded.image.info.get("icc_profile"))


def _reduce_bit_depth(decoded: DecodedImage, scale: Scale | None, legacy: bool) -> Image.Image:
    values, image = decoded.high_depth_values, decoded.image
    if values is None or (scale is None and values.shape[-1] == 3):
        return image
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite")
    pixels = resolve_file_scale(values, scale, not legacy and _is_16_bit(image)).to_uint8(values)
    if image.mode == "RGBA":
        pixels = np.dstack([pixels, np.asarray(image)[..., 3]])
    return _create_image(pixels)


def _is_16_bit(image: Image.Image) -> bool:
    """Pillow widens 16-bit PNM and signed 16-bit TIFF to its 32-bit mode I."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.mode != "F" and image.tag_v2.get(ExifTags.Base.BitsPerSample) != (32,)
    return image.mode != "F"


def _convert_to_opaque_srgb(image: Image.Image, profile: object = None) -> Image.Image:
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    is_transparent = image.has_transparency_data and not is_alpha_data(image)
    if isinstance(profile, bytes) and (transform := _get_srgb_transform(profile, mode)):
        rgba = image.convert("RGBA") if image.has_transparency_data else None
        image = apply_transform((rgba or image).convert(mode), transform)
        if rgba and is_transparent:
            image.putalpha(rgba.getchannel("A"))
    elif image.has_transparency_data and not is_transparent:
        image = image.convert(mode)
    return _flatten_alpha(image)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return _apply_background(image.convert("RGBA"))
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _apply_background(image: Image.Image) -> Image.Image:
    # A fixed background would hide strokes of the same shade.
    alpha = np.asarray(image.getchannel("A"))
    is_light = alpha.any() and np.average(np.asarray(image.convert("L")), weights=alpha) > 127
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image).convert("RGB")


def to_pillow_image(pixels: np.ndarray, *, legacy: bool = False) -> Image.Image:
    image = _create_image(pixels)
    return _flatten_alpha(image) if legacy else _convert_to_opaque_srgb(image)


def _create_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def resize_to_array(image: Image.Image, shape: ImageShape, box: Box | None = None) -> np.ndarray:
    height, width, channels = shape
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(shape)


def has_color(decoded: DecodedImage) -> bool:
    if decoded.high_depth_values is not None:
        return bool((decoded.high_depth_values[..., 1:] != decoded.high_depth_values[..., :1]).any())
    image = _convert_to_opaque_srgb(decoded.image)  # without the profile, whose rounding can tint gray pixels
    return image.mode != "L" and len({band.tobytes() for band in image.split()}) > 1
