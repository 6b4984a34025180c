import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tf2onnx
from models import own_models
from PIL import Image
from support import load_mnist, read_directory, run_cli, run_cli_json, train

import ensemble

IMAGES, LABELS = load_mnist().test.images[:37], load_mnist().test.labels

# Each script runs where importing this package fails, on batches of 37 and 1, followed by the printed usage code.
SCRIPT_PROLOGUE = "import sys; sys.modules['ensemble'] = None; import numpy as np; images = np.load('images.npy')\n"
SCRIPT_EPILOGUE = (
    "\nfor name in sys.argv[1:]: np.save(name + '.npy', np.concatenate([run(name, images), run(name, images[:1])]))"
)
RUNTIMES = {
    "keras": "import keras\ndef run(path, batch): return keras.saving.load_model(path)(batch)",
    "savedmodel": (
        "import tensorflow as tf\ndef run(path, batch):\n model = tf.saved_model.load(path)\n return model.serve(batch)"
    ),
    "onnx": (
        "import onnxruntime\n"
        "def run(path, batch): return onnxruntime.InferenceSession(path).run(None, {'images': batch})[0]"
    ),
    "litert": (
        "from ai_edge_litert.interpreter import Interpreter\n"
        "def run(path, batch): return [*Interpreter(path).get_signature_runner()(images=batch).values()][0]"
    ),
}


@pytest.mark.parametrize("format", RUNTIMES)
def test_export_loads_without_this_package_and_matches_predict(finished_run, format):
    loaded = ensemble.load()
    options_by_path = {f"mean.{format}": {}, f"vote.{format}": {"combine": "vote", "calibrate": True}}
    outputs = [
        run_cli("export", format=format, out=name, **options).stdout for name, options in options_by_path.items()
    ]
    page = Image.new("L", (400, 300), 230)
    page.paste(40, (150, 60), Image.fromarray(IMAGES[3, ..., 0]).resize((200, 200)))
    page.convert("RGB").save("photo.jpg")
    np.save("images.npy", IMAGES.astype(np.float32))
    script = f"{SCRIPT_PROLOGUE}{RUNTIMES[format]}{SCRIPT_EPILOGUE}\n{outputs[0].partition('without this package:')[2]}"
    assert subprocess.check_output([sys.executable, "-c", script, *options_by_path], text=True) == f"{LABELS[3]}\n"
    for name, options in options_by_path.items():
        expected = loaded.predict(IMAGES, adapt=False, **options).probabilities
        np.testing.assert_allclose(np.load(f"{name}.npy"), np.concatenate([expected, expected[:1]]), atol=1e-5, rtol=0)
    description = json.loads(Path(f"mean.{format}.json").read_text())
    assert description["classes"] == list("0123456789") and any("0..255" in rule for rule in description["preparation"])


def predict_with_onnx(loaded, **options):
    loaded.export("model.onnx", **options)
    return onnxruntime.InferenceSession("model.onnx").run(None, {"images": IMAGES.astype(np.float32)})[0]


def test_onnx_export_supports_combiners_single_members_and_user_models(working_directory, digits_path):
    loaded = train(data=digits_path, model=["cnn2", own_models.stock, own_models.Custom], members=3, steps=10)
    for options in ({"combine": "logits"}, {"combine": "greedy", "max_members": 2}):
        expected = loaded.predict(IMAGES, adapt=False, **options).probabilities
        np.testing.assert_allclose(predict_with_onnx(loaded, **options), expected, atol=1e-5, rtol=0)
    np.testing.assert_allclose(
        predict_with_onnx(loaded, member=1), loaded.predict(IMAGES, adapt=False).members[1], atol=1e-5
    )


def test_large_kernels_bypass_the_onnx_converter_and_are_stored_in_the_file(
    working_directory, digits_path, monkeypatch
):
    convert, sizes = tf2onnx.convert.from_function, []

    def convert_and_record_size(*arguments, **options):
        result = convert(*arguments, **options)
        sizes.append(result[0].ByteSize())
        return result

    monkeypatch.setattr(tf2onnx.convert, "from_function", convert_and_record_size)
    loaded = train(data=digits_path, model="classic", members=1, steps=5)
    np.testing.assert_allclose(predict_with_onnx(loaded), loaded.predict(IMAGES, adapt=False).probabilities, atol=1e-5)
    assert [graph_input.name for graph_input in onnx.load("model.onnx").graph.input] == ["images"]
    assert sizes[0] < Path("model.onnx").stat().st_size / 20


def test_usage_code_preprocesses_a_color_photo_like_predict(working_directory):
    random = np.random.default_rng(0)
    images, names = random.integers(0, 256, (40, 12, 20, 3), np.uint8), ['chat "noir"', "猫"]
    loaded = train(data=(images, np.array(names * 20)), model="mlp", members=1, steps=5)
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotated by 90 degrees
    Image.fromarray(images[0]).resize((30, 38)).save("photo.jpg", exif=exif)
    exec(run_cli_json("export", out="it's.onnx")["usage"], namespace := {})
    np.testing.assert_allclose(namespace["probabilities"], loaded.predict("photo.jpg").probabilities, atol=1e-5)
    assert namespace["classes"] == names


def test_export_stores_the_scale_of_16_bit_images(working_directory):
    images = np.random.default_rng(0).integers(0, 4096, (37, 9, 9), np.uint16)
    loaded = train(data=(images, np.arange(37) % 2), model="softmax", members=1, steps=5)
    description = json.loads(loaded.export("16-bit.keras").read_text())
    assert description["scale"]["white"] == 4095
    np.save("image.npy", images[0])
    exec("\n".join(description["usage"]), namespace := {})
    expected = loaded.predict(images, adapt=False).probabilities
    np.testing.assert_allclose(namespace["probabilities"], expected[:1], atol=1e-5)
    np.testing.assert_allclose(
        ensemble.load_files("16-bit.keras").predict(images, adapt=False).probabilities, expected, atol=1e-5
    )


def test_export_overwrites_only_its_unmodified_output(finished_run, working_directory):
    def is_rejected(**options):
        before = read_directory(working_directory)
        return run_cli("export", member=0, **options).exit_code == 2 and read_directory(working_directory) == before

    Path("site/assets").mkdir(parents=True)
    for name in ("site/assets/logo.png", "beside.keras.json"):
        Path(name).write_text("{}")
    assert is_rejected(format="savedmodel", out="site") and is_rejected(out="beside.keras")
    assert is_rejected(format="savedmodel", out="checkpoints", force=True)
    assert is_rejected(out=finished_run / "model.keras", force=True)
    assert not is_rejected(out="model.keras") and not is_rejected(out="model.keras", step=20)
    Path("model.keras").write_text("user content")
    with pytest.raises(ensemble.InputError, match="force=True"):
        ensemble.load().export("model.keras")
    assert not is_rejected(out="model.keras", force=True)


@pytest.mark.parametrize("out", ["predictions.csv", "predictions.json"])
def test_predict_overwrites_only_its_unmodified_output_and_never_labels(working_directory, out):
    for index, image in enumerate(IMAGES):
        Image.fromarray(image[..., 0]).save(f"{index}.png")
    Path("labels.csv").write_text("file,label\n" + "".join(f"{index}.png,{index % 2}\n" for index in range(37)))
    train(data="labels.csv", model="softmax", members=1, steps=1)
    before = read_directory(working_directory)
    for protected_path in ("labels.csv", "checkpoints/run-1/run.json"):
        assert run_cli("predict", "0.png", out=protected_path, force=True).exit_code == 2
    assert read_directory(working_directory) == before
    assert [run_cli("predict", "0.png", out=out).exit_code for _ in range(2)] == [0, 0]
    written = Path(out).read_bytes()
    corrected = re.sub(rb'(0\.png,|"label": ")([01])', lambda match: match[1] + b"%d" % (1 - int(match[2])), written)
    Path(out).write_bytes(corrected)
    assert "--force" in run_cli("predict", "0.png", out=out).stderr and Path(out).read_bytes() == corrected != written
    Path(out).write_text("source,label\n0.png,7\n")
    assert "--force" in run_cli("predict", "0.png", out=out).stderr and Path(out).read_text().endswith("7\n")
    assert run_cli("predict", "0.png", out=out, force=True).exit_code == 0


@pytest.mark.parametrize("out", ["predictions.csv", "predictions.json"])
def test_predict_preserves_every_user_edit(finished_run, out):
    loaded, path = ensemble.load(), Path(out)
    loaded.predict(IMAGES[:4], out=out)
    lines = path.read_bytes().splitlines(keepends=True)
    edits = [
        [*lines[:2], *lines[1:]],
        [lines[0], *lines[2:]],
        [lines[0], lines[2], lines[1], *lines[3:]],
        [re.sub(rb"(,error|,no,)", rb"\1,reviewed", line).replace(b'"label"', b'"note": 1, "label"') for line in lines],
    ]
    for content in map(b"".join, edits):
        path.write_bytes(content)
        with pytest.raises(ensemble.InputError, match="force=True"):
            loaded.predict(IMAGES[:4], out=out)
        assert path.read_bytes() == content


def test_predict_preserves_a_file_created_during_prediction(finished_run):
    batches = ensemble.load().predict_batches(IMAGES[:4], out="predictions.csv")
    next(batches)
    Path("predictions.csv").write_text("user content")
    with pytest.raises(ensemble.InputError, match="force=True"):
        list(batches)
    assert Path("predictions.csv").read_text() == "user content"


def test_forced_predict_preserves_a_model_description_and_an_input_table(finished_run):
    description = ensemble.load().export("model.keras", member=0)
    Path("scans").mkdir()
    np.savetxt("scans/test.csv", IMAGES[:4].reshape(4, -1), "%d", ",")
    loaded = ensemble.load_files("model.keras")
    for out in (description, "scans/test.csv"):
        with pytest.raises(ensemble.InputError, match="the input"):
            loaded.predict("scans", out=out, force=True)


def test_savedmodel_is_replaced_until_the_user_adds_a_file(finished_run):
    loaded = ensemble.load()
    for _ in range(2):
        loaded.export("served", format="savedmodel", member=0)
    Path("served/assets/labels.txt").write_text("user content")
    with pytest.raises(ensemble.InputError, match=r"contains assets/labels\.txt"):
        loaded.export("served", format="savedmodel", member=0, force=True)
