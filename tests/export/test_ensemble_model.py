import numpy as np
import pytest

from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import create_model_spec
from ensemble.engines.predictor import Predictor, predict_members
from ensemble.evaluation.combiners import Combiner, combine
from ensemble.export.formats import build_ensemble_model


@pytest.mark.parametrize("combiner", [Combiner("mean", (0.75, 0.25)), Combiner("mean", (0.25, 0.75), 2.0)])
def test_exported_model_matches_predict_with_nonuniform_member_weights(combiner):
    model_spec = create_model_spec("mlp", (4, 4, 1), 3)
    images = np.random.default_rng(0).integers(0, 256, (5, 4, 4, 1), np.uint8)
    weights = [get_engine().create_initial_weights(model_spec, seed) for seed in (0, 1)]
    probabilities = predict_members([(Predictor(model_spec), member_weights) for member_weights in weights], images, 3)
    exported = build_ensemble_model([(model_spec, member_weights) for member_weights in weights], combiner)(
        images.astype(np.float32)
    )
    np.testing.assert_allclose(exported, combine(probabilities, combiner), atol=1e-6)
