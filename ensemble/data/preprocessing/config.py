"""The parameters that convert an image to model input."""

from dataclasses import dataclass

from ensemble.data.preprocessing.scale import Scale

ImageShape = tuple[int, int, int]  # height, width, channels

DECODER_VERSION = 3
DEFAULT_MAX_SIDE = 64  # step time grows with the area; this keeps training on a CPU practical


@dataclass(frozen=True)
class PreprocessingConfig:
    height: int
    width: int
    channels: int
    handwriting: bool = False
    ink_share: float = 20 / 28  # for handwriting: the longer side of a character, as a fraction of the frame
    scale: Scale | None = None  # of images that are not 8-bit or 0..1; None if the run trained on none
    decoder_version: int = DECODER_VERSION  # a run keeps the version that it was trained with

    @property
    def shape(self) -> ImageShape:
        return self.height, self.width, self.channels

    @property
    def min_decode_side(self) -> int:
        """The minimum side at which a large JPEG is decoded. Below 128, near-duplicate detection is unreliable."""
        side = max(self.height, self.width)
        return 8 * side if self.decoder_version == 1 else max(128, 2 * side)

    @property
    def has_legacy_decoder(self) -> bool:
        """Whether to decode as versions 1 and 2 did. A stored run identifies its images by hashes of those pixels.

        They use the first page of any TIFF, ignore ICC profiles and treat every alpha channel as transparency.
        Without a `scale`, they read 16-bit grayscale as 8-bit if no value exceeds 255.
        """
        return self.decoder_version < 3

    def describe_steps(self) -> list[str]:
        """Return instructions that reproduce the preprocessing without this package."""
        legacy, side = self.has_legacy_decoder, self.min_decode_side
        scaling = "Reduce 16-bit values to their upper 8 bits"
        scaling += ", unless the image is grayscale and no value exceeds 255." if legacy else "."
        if self.scale:
            scaling = f"{self.scale.describe_mapping()}, clipped to 0..255. "
            array_rule = "Image files must first be standardized as the training arrays were."
            scaling += array_rule if self.scale.standardised else "8-bit images are unchanged."
        steps = [
            f"To match a large JPEG exactly, call Pillow's draft(None, ({side}, {side})) on it first"
            + ("." if self.decoder_version == 1 else ", and resize the box that it returns."),
            "Apply the EXIF orientation.",
            scaling,
            "Ignore any ICC profile." if legacy else "Convert an embedded ICC profile to sRGB (perceptual intent).",
            *([] if legacy else ["Drop an alpha channel that holds data, as `is_alpha_data` in `usage` defines it."]),
            "Composite an image with transparency over white, or over black if its visible pixels are mostly light.",
            "Convert it to grayscale (0.299 R + 0.587 G + 0.114 B)." if self.channels == 1 else "Convert it to RGB.",
        ]
        if self.handwriting:
            box = round(self.ink_share * min(self.height, self.width))
            steps.append(
                "The model expects white strokes on black. Invert dark writing, set the background to 0, scale the "
                f"character to {box} pixels on its longer side, and center it by its center of mass."
            )
        return [
            *steps,
            f"Resize the whole image to {self.height} pixels high and {self.width} wide, without cropping, "
            "with an antialiased bilinear filter (Pillow's Image.resize with BILINEAR).",
            f"Pass float32 values in 0..255, shaped (batch, {self.height}, {self.width}, {self.channels}).",
        ]


def compute_default_size(height: int, width: int) -> tuple[int, int]:
    """Downscale to at most DEFAULT_MAX_SIDE per side, preserving the aspect ratio."""
    scale = min(1.0, DEFAULT_MAX_SIDE / max(height, width))
    # A narrow image keeps up to 8 pixels per side, which a model's pooling layers require.
    return max(min(height, 8), round(height * scale)), max(min(width, 8), round(width * scale))
