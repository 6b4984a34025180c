"""Image files with ICC profiles, alpha channels, 16-bit samples and several pages."""

import struct
import zlib

import numpy as np
import pillow_heif
from data.source_files import create_noise_images
from PIL import Image, ImageCms

RGB, GREY = create_noise_images(1, (16, 16, 3))[0], create_noise_images(1, (16, 16), seed=1)[0]
RADIUS = np.hypot(*(np.indices((16, 16)) - 7.5))
DISC = np.clip((6 - RADIUS) * 128, 0, 255).astype(np.uint8)
D50 = (0.9642, 1, 0.8249)
# The XYZ coordinates of the red, green and blue primaries, adapted to D50.
SRGB_PRIMARIES = np.array([(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)])
ADOBE_PRIMARIES = np.array([(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)])
P3_PRIMARIES = np.array([(0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)])


def decode_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def pack_fixed_point(values):
    return np.rint(np.ravel(values) * 65536).astype(">i4").tobytes()


def build_profile(color_space, tags, connection_space=b"XYZ "):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + pack_fixed_point(D50)}
    table, body = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(content))
        body += content
    size = 128 + len(table) + len(body)
    header = struct.pack(">I4xI4s4s4s12x4s28x", size, 0x02100000, b"scnr", color_space, connection_space, b"acsp")
    return (header + pack_fixed_point(D50)).ljust(128, b"\0") + table + body


def build_curve(to_linear):
    samples = np.rint(to_linear(np.linspace(0, 1, 1024)) * 65535)
    return b"curv" + struct.pack(">4xI", 1024) + samples.astype(">u2").tobytes()


def build_rgb_profile(primaries, to_linear):
    tags = {
        name + b"XYZ": b"XYZ \0\0\0\0" + pack_fixed_point(xyz)
        for name, xyz in zip(b"r g b".split(), primaries, strict=True)
    }
    return build_profile(b"RGB ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), build_curve(to_linear)))


def build_cmyk_profile():
    """Only the K channel has an effect: L* falls linearly from 100 to 0."""
    identity, grid = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)
    table = b"mft1\0\0\0\0\4\3\2\0" + pack_fixed_point(np.eye(3)) + identity * 4 + grid + identity * 3
    return build_profile(b"CMYK", {b"A2B0": table}, b"Lab ")


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ADOBE_PROFILE = build_rgb_profile(ADOBE_PRIMARIES, lambda values: values**2.2)
P3_PROFILE = build_rgb_profile(P3_PRIMARIES, decode_srgb)
GRAY_PROFILE = build_profile(b"GRAY", {b"kTRC": build_curve(lambda values: values**1.8)})


def save_image(path, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)


def save_16_bit_png(path, values):
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def save_pages(path, *pages, subfile_types=None):
    images = [Image.fromarray(page) for page in pages]
    for image, subfile_type in zip(images, subfile_types or [0] * len(pages), strict=True):
        image.encoderinfo = {"tiffinfo": {254: subfile_type}}
    images[0].save(path, save_all=True, append_images=images[1:], **images[0].encoderinfo)


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def save_heic(path, **options):
    pillow_heif.encode("RGB", (16, 16), RGB.tobytes(), path, quality=-1, chroma=444, **options)


def save_palette_image(path, **options):
    image = Image.fromarray(GREY // 16)
    image.putpalette(RGB[0].tobytes())
    image.save(path, **options)


# Decoder versions 2 and 3 give the same pixels for these.
UNAFFECTED_FILES = {
    "cut-out.png": lambda path: save_image(path, np.dstack([RGB, DISC])),
    "cut-out-la.png": lambda path: save_image(path, np.dstack([GREY, DISC])),
    "translucent-icon.png": lambda path: save_image(path, np.dstack([RGB * (DISC > 0)[..., None], DISC // 2])),
    "faint-drawing.png": lambda path: save_image(path, np.dstack([RGB * 0, GREY // 6])),
    "half-opacity.png": lambda path: save_image(path, np.dstack([RGB, GREY * 0 + 128])),
    "palette-alpha.png": lambda path: save_palette_image(path, transparency=bytes(range(0, 256, 16))),
    "palette-key.gif": lambda path: save_palette_image(path, transparency=3),
    "colour-key.png": lambda path: save_image(path, RGB, transparency=tuple(RGB[0, 0].tolist())),
    "srgb.png": lambda path: save_image(path, RGB, icc_profile=SRGB_PROFILE),
    "srgb.jpg": lambda path: save_image(path, RGB, icc_profile=SRGB_PROFILE),
    "srgb-v2.png": lambda path: save_image(path, RGB, icc_profile=build_rgb_profile(SRGB_PRIMARIES, decode_srgb)),
    "damaged-profile.jpg": lambda path: save_image(path, RGB, icc_profile=ADOBE_PROFILE[:100]),
    "mismatched-profile.png": lambda path: save_image(path, GREY, icc_profile=ADOBE_PROFILE),
    "16-bit.png": lambda path: save_image(path, GREY.astype(np.uint16) * 257),
    "16-bit-rgb.png": lambda path: save_16_bit_png(path, RGB.astype(np.uint16) * 16),
    "16-bit-rgb.ppm": lambda path: path.write_bytes(b"P6 16 16 65535\n" + (RGB * 16.0).astype(">u2").tobytes()),
    "16-bit-la.png": lambda path: save_16_bit_png(path, np.dstack([GREY, DISC]).astype(np.uint16) * 257),
    "32-bit.tif": lambda path: save_image(path, GREY.astype(np.int32)),
    "float.tif": lambda path: save_image(path, GREY / np.float32(255)),
    "rotated.png": lambda path: save_image(path, RGB, exif=build_exif(6)),
    "rotated.tif": lambda path: save_image(path, RGB, exif=build_exif(6)),
    "rotated-large.jpg": lambda path: save_image(path, create_noise_images(1, (531, 601, 3))[0], exif=build_exif(6)),
    "preview.jpg": lambda path: save_image(
        path, RGB, format="MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]
    ),
    "thumbnail.tif": lambda path: save_pages(path, RGB, RGB[::2, ::2]),
    "flagged-pages.tif": lambda path: save_pages(path, RGB, RGB[:4], GREY > 9, subfile_types=[0, 1, 4]),
}
AFFECTED_FILES = {
    "dark.png": lambda path: save_image(path, GREY.astype(np.uint16)),
    "dark.tif": lambda path: save_image(path, GREY.astype(np.uint16)),
    "dark.pgm": lambda path: save_image(path, GREY.astype(np.uint16)),
    "depth.png": lambda path: save_image(path, np.dstack([RGB, GREY // 6])),
    "depth-la.png": lambda path: save_image(path, np.dstack([RGB[..., 0], GREY // 6])),
    "depth-16-bit.png": lambda path: save_16_bit_png(path, np.dstack([RGB, GREY // 6]).astype(np.uint16) * 257),
    "infrared.tif": lambda path: save_image(path, np.dstack([RGB, GREY])),
    "label-mask.png": lambda path: save_image(path, np.dstack([RGB, DISC // 255])),
    "zero-alpha.png": lambda path: save_image(path, np.dstack([RGB, GREY * 0])),
    "adobe.png": lambda path: save_image(path, RGB, icc_profile=ADOBE_PROFILE),
    "adobe.jpg": lambda path: save_image(path, RGB, icc_profile=ADOBE_PROFILE),
    "adobe-palette.png": lambda path: save_palette_image(path, transparency=3, icc_profile=ADOBE_PROFILE),
    "p3-cut-out.png": lambda path: save_image(path, np.dstack([RGB, DISC]), icc_profile=P3_PROFILE),
    "p3.heic": lambda path: save_heic(path, icc_profile=P3_PROFILE),
    "grey-profile.jpg": lambda path: save_image(path, GREY, icc_profile=GRAY_PROFILE),
    "grey-profile-16-bit.png": lambda path: save_image(path, GREY.astype(np.uint16) * 257, icc_profile=GRAY_PROFILE),
    "cmyk.tif": lambda path: Image.frombytes("CMYK", (16, 16), np.dstack([RGB, GREY]).tobytes()).save(
        path, icc_profile=build_cmyk_profile()
    ),
    "thumbnail-first.tif": lambda path: save_pages(path, RGB[::2, ::2], RGB, subfile_types=[1, 0]),
    "bands.tif": lambda path: save_pages(path, *RGB.transpose(2, 0, 1)),
}
FILES = UNAFFECTED_FILES | AFFECTED_FILES


def write_file(directory, name):
    FILES[name](directory / name)
    return directory / name
