from pathlib import Path

import numpy as np
import pytest
from data.image_files import FILES, GREY, write_file

from ensemble.data import PreprocessingConfig, stream_images
from ensemble.data.preprocessing.scale import Scale
from ensemble.export.description import generate_usage_code


def run_preprocessing_code(path, preprocessing):
    """Run the usage code up to the line that defines `images`, without the model's runtime."""
    code = "\n".join(generate_usage_code(Path("model.onnx"), "onnx", preprocessing)[:-4]).replace(", onnxruntime", "")
    exec(code.replace("photo.jpg", str(path)).replace("image.npy", str(path)), variables := {})
    return variables["images"]


@pytest.mark.parametrize(
    "preprocessing",
    [
        PreprocessingConfig(16, 16, 3),
        PreprocessingConfig(9, 12, 1),
        PreprocessingConfig(16, 16, 3, scale=Scale(0, 4095)),
        PreprocessingConfig(16, 16, 3, scale=Scale(0, 65535)),
        PreprocessingConfig(16, 16, 3, scale=Scale(0, 1)),
        PreprocessingConfig(16, 16, 3, decoder_version=2),
        PreprocessingConfig(16, 16, 3, decoder_version=1),
    ],
)
def test_usage_code_matches_predict_preprocessing(preprocessing, tmp_path):
    compared, mismatched = [], []
    for name in FILES:
        path = write_file(tmp_path, name)
        (batch,) = stream_images([path], preprocessing, keep_going=True)
        if batch.errors == [None]:
            compared.append(name)
            if not np.array_equal(run_preprocessing_code(path, preprocessing), batch.images):
                mismatched.append(name)
    assert mismatched == [] and len(compared) > 30


@pytest.mark.parametrize(
    ("scale", "values"), [(Scale(-1, 1), GREY / 127.5 - 1), (Scale(-2, 3, standardised=True), GREY / 51 - 2)]
)
def test_usage_code_scales_arrays(scale, values, tmp_path):
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(
        run_preprocessing_code(tmp_path / "a.npy", PreprocessingConfig(16, 16, 1, scale=scale)).squeeze(), GREY
    )
