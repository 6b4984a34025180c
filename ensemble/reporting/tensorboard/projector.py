"""Write the files of TensorBoard's embedding projector. Their paths are relative, so the logs can be moved."""

import io
import math
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig

from ensemble.checkpoint.files import write_atomically
from ensemble.data import Dataset
from ensemble.reporting.encoding import encode_image, escape_line

MAX_POINTS = 1024
_THUMBNAIL_SIDE = 64
_EMBEDDINGS = {"outputs": "ensemble outputs", "hidden": "member 0, last hidden layer"}


class Projector:
    def __init__(self, directory: Path, dataset: Dataset) -> None:
        self.directory, self.classes = directory, dataset.classes
        self.split = dataset.validation if len(dataset.validation) else dataset.train  # out of fold
        self.images = self.split.images[:MAX_POINTS]
        self.side = min(_THUMBNAIL_SIDE, max(self.images.shape[1:3]))
        self.has_sprite = False

    def write(self, probabilities: np.ndarray, hidden: np.ndarray) -> None:
        if not self.has_sprite:
            write_atomically(self.directory / "sprite.png", encode_image(self._build_sprite(), compress_level=1))
            self.has_sprite = True
        probabilities = probabilities[:MAX_POINTS]
        write_atomically(self.directory / "labels.tsv", self._format_labels(probabilities.argmax(axis=1)).encode())
        config = ProjectorConfig()
        embeddings = _select_columns(probabilities), hidden[:, :MAX_POINTS]
        for (stem, name), values in zip(_EMBEDDINGS.items(), embeddings, strict=True):
            table = io.BytesIO()
            np.savetxt(table, values, "%.5g", "\t")
            write_atomically(self.directory / f"{stem}.tsv", table.getvalue())
            embedding = config.embeddings.add(tensor_name=name, tensor_path=f"{stem}.tsv", metadata_path="labels.tsv")
            embedding.sprite.image_path = "sprite.png"
            embedding.sprite.single_image_dim.extend([self.side, self.side])
        write_atomically(self.directory / "projector_config.pbtxt", text_format.MessageToBytes(config))

    def _format_labels(self, predicted: np.ndarray) -> str:
        classes, split = self.classes, self.split
        rows = [("true", "predicted", "correct", "source")]
        for label, prediction, source in zip(split.labels, predicted, split.sources, strict=False):
            rows.append((classes[label], classes[prediction], "yes" if label == prediction else "no", source))
        return "".join("\t".join(map(escape_line, row)) + "\n" for row in rows)

    def _build_sprite(self) -> Image.Image:
        grid_side = math.ceil(math.sqrt(len(self.images)))  # the projector requires a square grid
        sprite = Image.new("RGB", (grid_side * self.side,) * 2)
        for index, pixels in enumerate(self.images):
            thumbnail = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).resize((self.side,) * 2)
            sprite.paste(thumbnail, (index % grid_side * self.side, index // grid_side * self.side))
        return sprite


def _select_columns(probabilities: np.ndarray) -> np.ndarray:
    """Keep the `MAX_POINTS` classes with the highest variance, since the table is text that a browser must load."""
    return probabilities[:, np.sort(np.argsort(-probabilities.var(axis=0), kind="stable")[:MAX_POINTS])]
