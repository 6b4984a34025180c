"""A run's frozen backbone and the cache of its features, which all members on that backbone share."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.data import cache
from ensemble.data.preprocessing.batches import compute_image_keys
from ensemble.engines.interface import FeatureExtractor, get_engine
from ensemble.models.backbones.forward import compute_layer_shapes, get_embedding_size
from ensemble.models.specs import POOLED, Images, PretrainedArchitecture, Shape

ProgressCallback = Callable[[int, int, str], None]  # completed count, total count, description
_MAX_INDEX_ENTRIES = 500_000
_CACHE_FLUSH_INTERVAL_SECONDS = 2.0
_MIN_RELATIVE_VARIANCE = 0.01  # fraction of the mean variance; limits the amplification of near-constant features
STANDARDIZATION_EPSILON = 1e-12  # of a head's first layer, which the ridge solution must match
_TEXTURE_SCALE = 0.5  # relative to the embedding; 1 costs 0.5 percentage points of accuracy on photographs
_GRID_SCALE = 0.75  # the norm of a grid relative to that of the embedding
_FEATURES_VERSION = 1  # part of the cache key: increment it when a change to the code alters any bit of a feature


class FeatureCache:
    """Shards of features, keyed by image content so that other datasets and splits reuse them."""

    def __init__(self, identity: str) -> None:
        self._name = f"features-{identity}"

    def fill(self, features: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Copy the cached rows into `features` and return the indices of the missing rows."""
        locations = {key: (shard_id, offset) for key, shard_id, offset in self._read_index().tolist()}
        pairs_by_shard: dict[int, list[tuple[int, int]]] = {}
        for row, key in enumerate(keys.tolist()):
            if key in locations:
                shard_id, offset = locations[key]
                pairs_by_shard.setdefault(shard_id, []).append((row, offset))
        is_missing = np.ones(len(keys), bool)
        for shard_id, pairs in pairs_by_shard.items():
            if (shard := cache.load_array(f"{self._name}-{shard_id:x}")) is not None:
                rows, offsets = np.transpose(pairs)
                features[rows], is_missing[rows] = shard[offsets], False
        return np.flatnonzero(is_missing)

    def contains(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._read_index()[:, 0])

    def add(self, features: np.ndarray, keys: np.ndarray) -> None:
        """Write one shard. Concurrent processes may lose index entries, which only causes recomputation."""
        shard_id = np.frombuffer(hashlib.sha256(keys.tobytes()).digest(), np.uint64)[0]
        cache.save_array(f"{self._name}-{shard_id:x}", features)
        entries = np.column_stack([keys, np.full(len(keys), shard_id), np.arange(len(keys), dtype=np.uint64)])
        cache.save_array(self._name, np.concatenate([self._read_index(), entries])[-_MAX_INDEX_ENTRIES:])

    def _read_index(self) -> np.ndarray:
        """Return rows of (image key, shard ID, offset in the shard)."""
        index = cache.load_array(self._name)
        return np.empty((0, 3), np.uint64) if index is None else np.array(index)


class ConcatenatedFeatures:
    """The input of a head on several layers, which are not copied because other heads share them."""

    def __init__(self, layers: Sequence[np.ndarray]) -> None:
        self._layers, self.dtype = layers, layers[0].dtype
        self.shape = (*layers[0].shape[:-1], sum(layer.shape[-1] for layer in layers))

    def __len__(self) -> int:
        return len(self._layers[0])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.concatenate([layer[rows] for layer in self._layers], axis=-1)


class Backbone:
    """The frozen stages of `architecture`, which all heads with its name, size and tuned blocks share."""

    def __init__(self, architecture: PretrainedArchitecture, shape: Shape, tensors: Tensors) -> None:
        self.name, self.size, self.tuned_blocks = architecture.backbone, architecture.size, architecture.tuned_blocks
        self.image_shape, self.tensors, self.digest = shape, tensors, architecture.digest
        self.layer_shapes = compute_layer_shapes(self.name, tensors, self.size, self.tuned_blocks)
        self._extractors: dict[tuple[str, ...], FeatureExtractor] = {}
        if not self.digest:  # a new run
            digest = hashlib.sha256()
            for name in sorted(tensors):
                digest.update(np.ascontiguousarray(tensors[name]).data)
            self.digest = digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the weights unless blocks are tuned, because cluster workers receive precomputed features."""
        return vars(self) | {"_extractors": {}, "tensors": self.tensors if self.tuned_blocks else {}}

    def extract_features(
        self,
        images: Images,
        layers: Iterable[str],
        precision: str = "float32",
        progress: ProgressCallback | None = None,
        use_cache: bool = True,
    ) -> dict[str, np.ndarray]:
        """Return each of `layers`, from one forward pass that ends at the deepest."""
        features = {layer: _allocate_features((len(images), *self.layer_shapes[layer])) for layer in sorted({*layers})}
        missing_rows, completed_count, saved_count = np.arange(len(images)), 0, 0
        flush_time = time.monotonic() + _CACHE_FLUSH_INTERVAL_SECONDS

        def extract_batch(rows: np.ndarray) -> int:
            for array, batch in zip(features.values(), extractor(images[rows]), strict=True):
                array[rows] = batch
            return len(rows)

        pool = ThreadPoolExecutor(get_engine().default_worker_count)
        try:
            if use_cache and len(images):
                batches = _split_into_batches(missing_rows, 64)
                keys = np.concatenate(list(pool.map(lambda rows: compute_image_keys(images[rows]), batches)))
                caches = {layer: self._open_cache(layer, precision) for layer in features}
                missing_rows = np.unique(np.concatenate([caches[name].fill(features[name], keys) for name in caches]))
            if not len(missing_rows):
                return features
            extractor = self._get_extractor(list(features), precision)
            for row_count in pool.map(extract_batch, _split_into_batches(missing_rows, extractor.batch_size)):
                completed_count += row_count
                if use_cache and (time.monotonic() > flush_time or completed_count == len(missing_rows)):
                    unsaved_rows = missing_rows[saved_count:completed_count]
                    for layer, feature_cache in caches.items():
                        feature_cache.add(features[layer][unsaved_rows], keys[unsaved_rows])
                    saved_count, flush_time = completed_count, time.monotonic() + _CACHE_FLUSH_INTERVAL_SECONDS
                if progress:
                    progress(len(images) - len(missing_rows) + completed_count, len(images), f"Features of {self.name}")
        finally:
            pool.shutdown(cancel_futures=True)
        return features

    def compute_statistics(self, layers: Sequence[str], features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance that standardize the concatenated `layers` and weight their parts."""
        parts, embedding_size = [], get_embedding_size(self.name, self.tensors)  # each has a size and a scale
        for layer in layers:
            size = embedding_size if self.tuned_blocks else self.layer_shapes[layer][0]
            pooled_parts = [(embedding_size, 1.0), (size - embedding_size, _TEXTURE_SCALE)]
            parts += pooled_parts if layer == POOLED else [(size, _GRID_SCALE * math.sqrt(embedding_size / size))]
        variance, (sizes, scales) = features.var(axis=0), zip(*parts, strict=True)
        for part, scale in zip(np.split(variance, np.cumsum(sizes)[:-1]), scales, strict=True):
            part[:] = (part + _MIN_RELATIVE_VARIANCE * part.sum() / max(1, len(part))) / scale**2
        return features.mean(axis=0), variance

    def estimate_uncached_fraction(self, images: Images, layer: str, precision: str) -> float:
        rows = np.arange(0, len(images), max(1, len(images) // 64))
        feature_cache = self._open_cache(layer, precision)
        return 1 - feature_cache.contains(compute_image_keys(images[rows])).mean() if len(rows) else 0.0

    def _get_extractor(self, layers: list[str], precision: str) -> FeatureExtractor:
        if (key := (precision, *layers)) not in self._extractors:
            self._extractors[key] = get_engine().create_feature_extractor(self, layers, precision)
        return self._extractors[key]

    def _open_cache(self, layer: str, precision: str) -> FeatureCache:
        """Key the cache by every input, other than the image, that affects the bits of a feature."""
        network = self.digest, self.size, self.tuned_blocks, layer
        key = _FEATURES_VERSION, network, self.image_shape, precision, get_engine().get_cache_key()
        return FeatureCache(hashlib.sha256(repr(key).encode()).hexdigest()[:20])


def standardize_features(features: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return (features - mean) / np.sqrt(variance + STANDARDIZATION_EPSILON)


def _split_into_batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def _allocate_features(shape: tuple[int, ...]) -> np.ndarray:
    """Fall back to a memory-mapped file, because the inputs of tuned blocks are far larger than the images."""
    if cache.can_fit_in_memory((*shape, 4)):
        return np.empty(shape, np.float32)
    with cache.wrap_disk_space_errors(), cache.open_scratch_file() as file:
        for _ in range(shape[0]):  # with a sparse file, a full disk would crash the process
            file.write(bytes(4 * math.prod(shape[1:])))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)
