"""Download, locate and validate the published backbone weights, without importing TensorFlow."""

import hashlib
import math
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ensemble.checkpoint.tensors import Tensors
from ensemble.errors import EnsembleError

TensorLayout = dict[str, tuple[int, ...]]  # shapes by tensor name, as `transformers` and `timm` save them
_WEIGHTS_FILE = "model.safetensors"
_CONNECT_TIMEOUT_SECONDS = 6  # for the hub's first response
_MAX_SOCKET_TIMEOUT_SECONDS = 86_400  # the hub client's socket polling overflows above 24 days


def make_dinov2_layout(width: int, depth: int, grid: int) -> TensorLayout:
    layout: TensorLayout = {"embeddings.cls_token": (1, 1, width)}
    layout["embeddings.position_embeddings"] = (1, 1 + grid**2, width)
    layout |= _make_layer_layout("embeddings.patch_embeddings.projection", width, 3, 14, 14)
    layout |= _make_layer_layout("layernorm", width)
    for block in (f"encoder.layer.{index}" for index in range(depth)):
        for layer in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layout |= _make_layer_layout(f"{block}.attention.{layer}", width, width)
        for number in (1, 2):
            layout |= _make_layer_layout(f"{block}.norm{number}", width)
            layout[f"{block}.layer_scale{number}.lambda1"] = (width,)
        layout |= _make_mlp_layout(block, width)
    return layout


def infer_dinov2_layout(shapes: TensorLayout) -> TensorLayout:
    _, token_count, width = shapes["embeddings.position_embeddings"]
    depth = max(1, len(list_numbered_prefixes(shapes, "encoder.layer")))
    return make_dinov2_layout(width, depth, math.isqrt(token_count - 1))


def make_convnext_layout(widths: Sequence[int], depths: Sequence[int]) -> TensorLayout:
    layout = _make_layer_layout("stem.0", widths[0], 3, 4, 4) | _make_layer_layout("stem.1", widths[0])
    layout |= _make_layer_layout("head.norm", widths[-1])
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        if stage:
            layout |= _make_layer_layout(f"stages.{stage}.downsample.0", widths[stage - 1])
            layout |= _make_layer_layout(f"stages.{stage}.downsample.1", width, widths[stage - 1], 2, 2)
        for block in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            layout |= _make_layer_layout(f"{block}.conv_dw", width, 1, 7, 7)
            layout |= _make_layer_layout(f"{block}.norm", width)
            layout |= _make_mlp_layout(block, width) | {f"{block}.gamma": (width,)}
    return layout


def infer_convnext_layout(shapes: TensorLayout) -> TensorLayout:
    stages = list_numbered_prefixes(shapes, "stages")
    widths = [shapes[f"{stage}.blocks.0.gamma"][0] for stage in stages]
    return make_convnext_layout(widths, [len(list_numbered_prefixes(shapes, f"{stage}.blocks")) for stage in stages])


def make_mobilenet_layout(blocks: dict[str, Sequence[int]], final_width: int, embedding_size: int) -> TensorLayout:
    """Each block has an expanded width, a kernel size, a squeezed width (or 0) and an output width."""
    width = blocks["blocks.0.0"][-1]
    convolutions = [("conv_stem", "bn1", (width, 3, 3, 3))]
    layout = _make_layer_layout("conv_head", embedding_size, final_width, 1, 1)
    for block, (expanded, size, squeezed, output) in blocks.items():
        layers = {"conv_pw": (expanded, width, 1, 1), "conv_dw": (expanded, 1, size, size)}
        layers["conv_pwl"] = (output, expanded, 1, 1)
        if block == "blocks.0.0":  # it has no expansion
            layers = {"conv_dw": (width, 1, size, size), "conv_pw": (width, width, 1, 1)}
        convolutions += [(f"{block}.{name}", f"{block}.bn{n}", layers[name]) for n, name in enumerate(layers, 1)]
        if squeezed:
            layout |= _make_layer_layout(f"{block}.se.conv_reduce", squeezed, expanded, 1, 1)
            layout |= _make_layer_layout(f"{block}.se.conv_expand", expanded, squeezed, 1, 1)
        width = output
    for name, norm, shape in [*convolutions, ("blocks.6.0.conv", "blocks.6.0.bn1", (final_width, width, 1, 1))]:
        layout[f"{name}.weight"] = shape
        layout |= {f"{norm}.{role}": shape[:1] for role in ("weight", "bias", "running_mean", "running_var")}
    return layout


def infer_mobilenet_layout(shapes: TensorLayout) -> TensorLayout:
    blocks: dict[str, Sequence[int]] = {}
    for block in list_mobilenet_blocks(shapes):
        depthwise, squeezed = shapes[f"{block}.conv_dw.weight"], shapes.get(f"{block}.se.conv_reduce.bias", (0,))
        output = shapes.get(f"{block}.bn3.bias", shapes[f"{block}.bn2.bias"])
        blocks[block] = depthwise[0], depthwise[2], squeezed[0], output[0]
    return make_mobilenet_layout(blocks, shapes["blocks.6.0.conv.weight"][0], shapes["conv_head.bias"][0])


def list_mobilenet_blocks(names: Collection[str]) -> list[str]:
    return [block for stage in range(6) for block in list_numbered_prefixes(names, f"blocks.{stage}")]


def list_numbered_prefixes(names: Collection[str], prefix: str) -> list[str]:
    """Return `prefix.0`, `prefix.1` and so on, up to the first prefix that no name starts with."""
    length = next(index for index in count() if not any(name.startswith(f"{prefix}.{index}.") for name in names))
    return [f"{prefix}.{index}" for index in range(length)]


def _make_layer_layout(name: str, *shape: int) -> TensorLayout:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _make_mlp_layout(block: str, width: int) -> TensorLayout:
    layout = _make_layer_layout(f"{block}.mlp.fc1", 4 * width, width)
    return layout | _make_layer_layout(f"{block}.mlp.fc2", width, 4 * width)


class WeightsUnavailable(EnsembleError):
    """A backbone's weights cannot be downloaded, found or read."""


@dataclass(frozen=True)
class Release:
    repository: str
    revision: str
    size_bytes: int
    sha256: str
    infer_layout: Callable[[TensorLayout], TensorLayout]


RELEASES = {
    "mobilenet": Release(
        "timm/mobilenetv3_large_100.ra_in1k",
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        22_058_321,
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        infer_mobilenet_layout,
    ),
    "dinov2": Release(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        88_249_960,
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        infer_dinov2_layout,
    ),
    "convnext": Release(
        "timm/convnext_tiny.fb_in22k",
        "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        178_481_432,
        "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
        infer_convnext_layout,
    ),
}
RELEASE_NAMES = tuple(RELEASES)


def fetch_weights(name: str, directory: Path | None = None, timeout_seconds: float = threading.TIMEOUT_MAX) -> Tensors:
    """Return the tensors under their published names, from `directory` or else from the Hugging Face hub."""
    if directory is None:
        path = _download_weights(RELEASES[name], timeout_seconds)
    else:
        path = _find_weights_file(name, Path(directory).expanduser())
    try:
        return _read_weights(RELEASES[name], path)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        advice = "" if directory else f" Delete {path.resolve()} to download it again."
        raise WeightsUnavailable(f"Cannot use {path} as the weights of {name}: {error}.{advice}") from error


def _find_weights_file(name: str, directory: Path) -> Path:
    release = RELEASES[name]
    owner, model = release.repository.split("/")
    snapshot = f"models--{owner}--{model}/snapshots/{release.revision}"
    subdirectories = name, model, release.repository, snapshot, f"hub/{snapshot}", ""
    candidates = [directory / f"{stem}.safetensors" for stem in (name, model)]
    candidates += [directory / subdirectory / _WEIGHTS_FILE for subdirectory in subdirectories]
    if path := next(filter(Path.is_file, candidates), None):
        return path
    problem = "contains no weights" if directory.is_dir() else "is not a directory with the weights"
    url = f"https://huggingface.co/{release.repository}/resolve/{release.revision}/{_WEIGHTS_FILE}"
    raise WeightsUnavailable(f"{directory} {problem} of {name}. Save {url} as {candidates[0]}.")


def _download_weights(release: Release, timeout_seconds: float) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils import tqdm

    cached_path = hub.try_to_load_from_cache(release.repository, _WEIGHTS_FILE, revision=release.revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    # The client prefers its environment variables to a call's arguments, and reads them through these constants.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(hub.constants, setting, min(getattr(hub.constants, setting), _MAX_SOCKET_TIMEOUT_SECONDS))
    is_awaited = True

    class ProgressBar(tqdm):  # a download that continues in the background must not write to the training display
        def display(self, *args: Any, **kwargs: Any) -> Any:
            return is_awaited and super().display(*args, **kwargs)

    url = hub.hf_hub_url(release.repository, "config.json", revision=release.revision)
    download = partial(hub.hf_hub_download, release.repository, _WEIGHTS_FILE, revision=release.revision)
    try:
        # If the hub is unreachable, a download retries for minutes, and the client's timeouts do not cover DNS.
        probe = partial(hub.get_hf_file_metadata, url, timeout=2 * _CONNECT_TIMEOUT_SECONDS)
        message = "it takes too long for the time limit, so train once without one"
        connect_timeout = _CONNECT_TIMEOUT_SECONDS, f"no response in {_CONNECT_TIMEOUT_SECONDS} seconds"
        _call_with_timeout(probe, *min(connect_timeout, (timeout_seconds, message)))
        return Path(_call_with_timeout(partial(download, tqdm_class=ProgressBar), timeout_seconds, message))
    except Exception as error:  # the client propagates the exceptions of its HTTP and transfer libraries
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise WeightsUnavailable(f"Cannot download {release.repository} from the hub: {cause}.") from error
    finally:
        is_awaited = False


def _call_with_timeout[T](function: Callable[[], T], timeout_seconds: float, message: str) -> T:
    """Raise `TimeoutError(message)` after `timeout_seconds`. `function` then continues in a daemon thread."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if not future.done():
        raise TimeoutError(message)
    return future.result()


def _read_weights(release: Release, path: Path) -> Tensors:
    if path.stat().st_size == release.size_bytes:
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != release.sha256:
                raise ValueError("it is corrupt: its checksum differs from that of the published file")
    with safe_open(path, "numpy") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        try:
            expected_shapes = release.infer_layout(shapes)
        except (KeyError, IndexError):
            raise ValueError("it contains a different architecture") from None
        for name, shape in expected_shapes.items():
            if shapes.get(name) != shape:
                raise ValueError(f"its tensor {name} is {shapes.get(name, 'absent')}, not {shape}")
        tensors = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in expected_shapes}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise ValueError("some of its values are not finite")
    return tensors
