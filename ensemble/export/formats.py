"""Build an ensemble as one Keras model, and write it in each export format with its class names."""

import importlib.util
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ensemble.checkpoint.files import check_writable, make_directory, move_durably, wrap_write_errors
from ensemble.engines.model_spec import ModelSpec, group_layers_by_backbone
from ensemble.engines.predictor import Weights
from ensemble.engines.tensorflow.backbones import build_frozen_model
from ensemble.engines.tensorflow.backend import filter_native_stderr, keras, tf, use_default_keras_config
from ensemble.engines.tensorflow.cnn import CNN
from ensemble.engines.tensorflow.network import Network, build_network, call_model
from ensemble.errors import EnsembleError, InputError
from ensemble.evaluation.combiners import MIN_PROBABILITY, Combiner
from ensemble.export.description import get_description_path, is_unchanged_export, read_description, write_description
from ensemble.export.overwrite_policy import check_overwrite
from ensemble.models.specs import BuiltInArchitecture
from ensemble.option_formatting import format_option
from ensemble.options import PathLike

ops = keras.ops
_CLASSES_FILE = "classes.json"
_FORMAT_BY_SUFFIX = {".keras": "keras", ".tflite": "litert", ".onnx": "onnx"}
_SAVEDMODEL_ENTRY = re.compile(
    r"(saved_model|fingerprint)\.pb|assets|assets\.extra(/classes\.json)?"
    r"|variables(/variables\.(index|data-\d+-of-\d+))?"
)


def _get_input_signature(model: keras.Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(model.input_shape, tf.float32, name="images")]


def _append_classes(path: Path, classes: str) -> None:
    """Append to the zip archive that a .keras file is, and in which LiteRT stores a model's associated files."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_CLASSES_FILE, classes)


def _write_keras(model: keras.Model, path: Path, classes: str) -> None:
    model.save(path)
    _append_classes(path, classes)


def _write_savedmodel(model: keras.Model, path: Path, classes: str) -> None:
    model.export(path, format="tf_saved_model", input_signature=_get_input_signature(model), verbose=False)
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / _CLASSES_FILE).write_text(classes)


def _write_litert(model: keras.Model, path: Path, classes: str) -> None:
    """Use only built-in operations, since mobile runtimes have no others."""
    _write_savedmodel(model, path.with_name("source"), classes)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path.with_name("source")), ["serving_default"])
    path.write_bytes(converter.convert())
    _append_classes(path, classes)


def _write_onnx(model: keras.Model, path: Path, classes: str) -> None:
    import onnx

    from ensemble.export.onnx_conversion import convert_to_onnx

    onnx_model = convert_to_onnx(model, *_get_input_signature(model))
    onnx.helper.set_model_props(onnx_model, {"classes": classes})
    path.write_bytes(onnx_model.SerializeToString())
    onnx.checker.check_model(path)  # tf2onnx only logs operations that it cannot convert


_WRITERS = {"keras": _write_keras, "savedmodel": _write_savedmodel, "litert": _write_litert, "onnx": _write_onnx}


def infer_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
        raise InputError(
            f"Cannot infer the format of {path}. Specify {format_option('format')}: {', '.join(_WRITERS)}."
        )
    return _FORMAT_BY_SUFFIX[path.suffix.lower()]


def check_export_path(path: Path, format: str, inputs: Sequence[PathLike] = (), force: bool = False) -> None:
    if format not in _WRITERS:
        raise InputError(f"Unknown {format_option('format')} {format!r}. Choose from {', '.join(_WRITERS)}.")
    if format == "onnx" and importlib.util.find_spec("tf2onnx") is None:
        raise InputError('ONNX export requires the optional package tf2onnx. In the checkout: pip install ".[onnx]"')
    if format == "keras" and path.suffix != ".keras":
        raise InputError(f"Keras only loads files whose name ends in .keras, but the output path is {path}.")
    if format != "savedmodel" and path.is_dir():
        raise InputError(f"{path} is a directory. Specify the path of the file to write.")
    if format == "savedmodel" and (path.is_file() or path.name in ("", "..")):
        raise InputError(f"A SavedModel requires a dedicated directory, and {path} cannot be used as one.")
    check_overwrite(path, _is_empty_or_unchanged, inputs, force, _find_protection_reason(path))
    # `force` applies to the path that the user specified, not to the description beside it.
    is_description = bool(read_description(get_description_path(path)))
    reason = None if is_description else f"would be the description of {path}, but was not written by an export"
    check_overwrite(get_description_path(path), lambda _: is_description, inputs, force, reason)
    check_writable(path.absolute().parent)


def _is_empty_or_unchanged(path: Path) -> bool:
    return (path.is_dir() and not any(path.iterdir())) or is_unchanged_export(path)


def _find_protection_reason(path: Path) -> str | None:
    """Return why `force` must not replace `path`, or None if it is absent, empty, or contains only a model."""
    description = read_description(get_description_path(path))
    if not path.is_dir():
        return None if description or path.suffix.lower() in _FORMAT_BY_SUFFIX else "is not a model file"
    # Assets have arbitrary names. Only the digest, which does not cover empty files, shows that the export wrote them.
    has_valid_digest = "sha256" in description and is_unchanged_export(path)
    for entry in path.rglob("*"):
        name = entry.relative_to(path).as_posix()
        is_asset = has_valid_digest and entry.parent == path / "assets" and entry.is_file() and entry.stat().st_size > 0
        if entry.is_symlink() or not (is_asset or _SAVEDMODEL_ENTRY.fullmatch(name)):
            return f"contains {name}, which is not part of an exported SavedModel"
    if any(path.iterdir()) and not (description or (path / "saved_model.pb").is_file()):
        return "is a directory without saved_model.pb"
    return None


def write_model(model: keras.Model, path: Path, format: str, description: dict[str, Any]) -> Path:
    make_directory(parent := path.absolute().parent)
    with wrap_write_errors(path), tempfile.TemporaryDirectory(dir=parent, prefix=".") as staging_directory:
        staged_model = Path(staging_directory, f"model{path.suffix}")
        try:
            with use_default_keras_config(), filter_native_stderr(), redirect_stdout(io.StringIO()):
                _WRITERS[format](model, staged_model, json.dumps(description["classes"]))
        except Exception as error:
            raise EnsembleError(f"Cannot export this model as {format}: {error}") from error
        staged_description = write_description(staged_model, description)
        if path.is_dir():
            if reason := _find_protection_reason(path):  # files may have been added during the conversion
                raise InputError(f"{path} {reason}, so it is never replaced. Choose another path, or move it.")
            move_durably(path, Path(staging_directory, "replaced"))
        move_durably(staged_model, path)
        move_durably(staged_description, get_description_path(path))
        return get_description_path(path)


def read_exported_classes(path: Path) -> tuple[str, ...] | None:
    """Return the class names of a .keras file. Earlier versions stored them only in the description."""
    with zipfile.ZipFile(path) as archive:
        if _CLASSES_FILE in archive.namelist():
            return tuple(map(str, json.loads(archive.read(_CLASSES_FILE))))
    return tuple(read_description(get_description_path(path))["classes"]) if is_unchanged_export(path) else None


@use_default_keras_config()
def build_ensemble_model(members: Sequence[tuple[ModelSpec, Weights]], combiner: Combiner) -> keras.Model:
    """Return a model that computes `evaluation.combiners.combine` of the members with built-in Keras operations."""
    images = keras.Input(members[0][0].shape, name="images", dtype="float32")
    layers = group_layers_by_backbone([model_spec for model_spec, _ in members])
    features = {backbone: build_frozen_model(backbone, names)(images) for backbone, names in layers.items()}

    def get_member_input(spec: ModelSpec) -> keras.KerasTensor:
        parts = [features[spec.backbone][layer] for layer in spec.layers] if spec.backbone else [images]
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=-1)

    outputs = [
        _call_member(network, get_member_input(members[index][0]), index)
        for index, network in enumerate(_iter_loaded_networks(members))
    ]
    member_weights = combiner.weights or [1 / len(outputs)] * len(outputs)

    def compute_weighted_mean(values: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
        return _sum_tensors([value * weight for value, weight in zip(values, member_weights, strict=True)])

    if combiner.rule == "logits":
        combined = ops.softmax(compute_weighted_mean([_compute_clipped_log(output) for output in outputs]))
    else:
        combined = compute_weighted_mean(outputs)
    if combiner.rule == "vote":
        combined = _sum_tensors([combined, *map(_compute_one_hot_vote, outputs)]) / (len(outputs) + 1)
    if combiner.temperature != 1:
        combined = ops.softmax(_compute_clipped_log(combined) / combiner.temperature)
    return keras.Model(images, keras.layers.Identity(name="probabilities")(combined), name="ensemble")


def _iter_loaded_networks(members: Sequence[tuple[ModelSpec, Weights]]) -> Iterator[Network]:
    """Reuse one network per built-in architecture, which is safe because `_call_member` copies its weights."""
    networks: dict[BuiltInArchitecture, Network] = {}
    for spec, weights in members:
        if isinstance(spec.architecture, BuiltInArchitecture):
            network = networks[spec.architecture] = networks.get(spec.architecture) or build_network(spec)
        else:
            network = build_network(spec)
        network.load_weights(weights)
        yield network


def _call_member(network: Network, images: keras.KerasTensor, index: int) -> keras.KerasTensor:
    model = network.model.to_standard_model() if isinstance(network.model, CNN) else network.model
    model.name = f"member_{index}"
    outputs = call_model(model, images if network.rescales_pixels else keras.layers.Rescaling(1 / 255)(images), False)
    return outputs if network.ends_in_softmax else keras.layers.Softmax()(outputs)


def _sum_tensors(values: list[keras.KerasTensor]) -> keras.KerasTensor:
    return keras.layers.Add()(values) if len(values) > 1 else values[0]


def _compute_one_hot_vote(probabilities: keras.KerasTensor) -> keras.KerasTensor:
    """Return the one-hot first maximum. Keras's argmax uses operations that LiteRT and ONNX lack."""
    is_maximum = ops.cast(ops.equal(probabilities, ops.max(probabilities, axis=-1, keepdims=True)), "float32")
    return is_maximum * ops.cast(ops.equal(ops.cumsum(is_maximum, axis=-1), 1.0), "float32")


def _compute_clipped_log(probabilities: keras.KerasTensor) -> keras.KerasTensor:
    return ops.log(ops.maximum(probabilities, MIN_PROBABILITY))
