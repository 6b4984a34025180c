"""Display names of a run's models."""

from ensemble.models.backbones.defaults import BackboneChoice
from ensemble.runs.config import ModelConfig, RunConfig


def list_member_models(config: RunConfig) -> list[ModelConfig]:
    return list(map(config.get_model, range(config.members)))


def format_model_name(config: RunConfig, model: ModelConfig) -> str:
    """Include a backbone's input size and layers only if they differ between its members."""
    if not (head := model.head):
        return model.name
    heads = [other.head for other in list_member_models(config) if other.head and other.name == model.name]
    side = head.size[0] if any(other.size != head.size for other in heads) else None
    layers = head.layers if any(other.layers != head.layers for other in heads) else ()
    return str(BackboneChoice(model.name, side, layers))


def list_model_names(config: RunConfig) -> list[str]:
    """Return the distinct names of the models that members use, in member order."""
    return list(dict.fromkeys(format_model_name(config, model) for model in list_member_models(config)))
