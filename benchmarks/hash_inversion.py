"""Measure how well thumbnails can be reconstructed from the perceptual hashes that a run stores.

python benchmarks/hash_inversion.py DATASET... [--output PNG]

The decoders are fitted on the test split and reconstruct training images. The PNG has three rows per data set: the
thumbnails, the linear decoder's output and the beam search's output.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from ensemble.data import Dataset, duplicates, load_dataset

SAMPLE_COUNT, BEAM_WIDTH, RIDGE_PENALTY = 50, 500, 300
GRAY_COUNT, COLOR_COUNT = 16 * 16, 4 * 4 * 3


def load_examples(dataset: Dataset, split_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened thumbnails of a split and their stored hashes."""
    split, hashes = dataset.get_split(split_name), dataset.split_assignment.hashes
    _, rows, hash_rows = np.intersect1d(split.keys, hashes["key"], return_indices=True)
    thumbnails = duplicates.compute_thumbnails(split.images[:][rows], split.keys[rows], hashes["side"][hash_rows])
    cells = np.hstack([thumbnails[name].reshape(len(rows), -1) for name in ("grey", "colour")])
    return cells.astype(float), hashes[hash_rows]


def get_phases(hashes: np.ndarray) -> np.ndarray:
    return (hashes["residues"].reshape(len(hashes), -1) + 0.5) / duplicates.RESIDUE_LEVELS


def decode_linearly(hashes: np.ndarray, known_cells: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Ridge regression from the sine and cosine of each residue."""
    features, known = (np.exp(2j * np.pi * get_phases(records)).view(float) for records in (hashes, known_hashes))
    mean, gram = known_cells.mean(axis=0), known.T @ known + RIDGE_PENALTY * np.eye(known.shape[1])
    return mean + features @ np.linalg.solve(gram, known.T @ (known_cells - mean))


def compute_projection_matrix() -> np.ndarray:
    basis = np.zeros(GRAY_COUNT + COLOR_COUNT, duplicates.THUMBNAIL_DTYPE)
    basis["grey"][:GRAY_COUNT] = np.eye(GRAY_COUNT).reshape(-1, 16, 16)
    basis["colour"][GRAY_COUNT:] = np.eye(COLOR_COUNT).reshape(-1, 4, 4, 3)
    return (duplicates._project_thumbnails(basis) / duplicates.PROJECTION_GAINS[:, None]).reshape(len(basis), -1)


def decode_by_search(record: np.ndarray, known_cells: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Undo the modulo operation by beam search, under a Gaussian prior fitted on images of similar contrast."""
    contrast, matrix = max(record["contrast"], 1), compute_projection_matrix()
    weights = np.exp(-5 * np.log(known_hashes["contrast"].clip(1).astype(float) / contrast) ** 2)
    mean = np.average(known_cells, axis=0, weights=weights)
    prior = np.cov(known_cells.T, aweights=weights, bias=True) + (contrast / 10) ** 2 * np.eye(len(mean))
    periods = record["periods"].repeat(64).astype(float)
    residues = get_phases(record[None])[0] * periods
    covariance = matrix.T @ prior @ matrix + np.diag((periods / duplicates.RESIDUE_LEVELS) ** 2 / 12)
    decoder = np.linalg.solve(covariance, matrix.T @ prior)
    beam, costs, remaining = (mean @ matrix)[None], np.zeros(1), np.ones(len(periods), bool)
    while remaining.any():
        index = np.where(remaining, covariance.diagonal() / periods**2, np.inf).argmin()
        remaining[index] = False
        offsets = (residues[index] - beam[:, index]) / periods[index]
        errors = ((offsets - np.rint(offsets))[:, None] + np.arange(-2, 3)) * periods[index]
        costs = (costs[:, None] + errors**2 / covariance[index, index]).ravel()
        best, gains = np.argsort(costs)[:BEAM_WIDTH], covariance[index] / covariance[index, index]
        beam, costs = beam[best // 5] + errors.ravel()[best, None] * gains, costs[best]
        covariance = covariance - np.outer(covariance[index], gains)
    return mean + (beam[0] - mean @ matrix) @ decoder


def measure_inversion(path: Path) -> np.ndarray:
    """Print each decoder's correlation with the thumbnails, and return the rows of the PNG."""
    dataset = load_dataset(path)
    cells, hashes = (array[:SAMPLE_COUNT] for array in load_examples(dataset, "train"))
    known = load_examples(dataset, "test")
    outputs = {
        "mean image, without the hash": np.tile(known[0].mean(axis=0), (len(cells), 1)),
        "linear decoder": decode_linearly(hashes, *known),
        "beam search": np.stack([decode_by_search(record, *known) for record in hashes]),
    }
    for name, output in outputs.items():
        correlations = np.corrcoef(cells[:, :GRAY_COUNT], output[:, :GRAY_COUNT]).diagonal(len(cells))
        print(
            f"{path.stem:10} {name:28} | mean correlation {correlations.mean():5.2f}"
            f" | above 0.85: {(correlations > 0.85).sum()} of {len(cells)}"
        )
    rows = (cells, outputs["linear decoder"], outputs["beam search"])
    return np.vstack([np.hstack(row[:, :GRAY_COUNT].reshape(-1, 16, 16)) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    pixels = np.vstack([measure_inversion(path) for path in arguments.datasets])
    if arguments.output:
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)).save(arguments.output)


if __name__ == "__main__":
    main()
