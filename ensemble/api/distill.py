"""`distill`: train one model on an ensemble's probabilities."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from ensemble.api.ensemble import Ensemble
from ensemble.api.members import RunMembers
from ensemble.api.train import check_names_and_directories, evaluate_members, open_listener, train_members
from ensemble.engines.interface import get_engine
from ensemble.errors import InputError
from ensemble.evaluation.combiners import combine
from ensemble.evaluation.result import Evaluation
from ensemble.models.backbones.defaults import BackboneChoice, get_default_hyperparameters
from ensemble.models.builtins import LONG_RUN_SHIFT, TUNED_MODELS, expand_model_choices
from ensemble.models.specs import Augmentation, Images, UserArchitecture
from ensemble.option_fields import with_option_keywords
from ensemble.option_formatting import format_option
from ensemble.options import DistillOptions, MemberOptions, ModelOptions, TrainOptions
from ensemble.reporting.terminal.console import create_api_console
from ensemble.reporting.terminal.progress import ProgressBar
from ensemble.reporting.terminal.results import build_distillation_table, show_training
from ensemble.runs.config import ModelConfig, RunOrigin
from ensemble.runs.root import check_name_available, open_run
from ensemble.training import setup
from ensemble.training.config import is_fine_tuned
from ensemble.training.model_selection import load_model_selector

HARD_LABEL_WEIGHT = 0.5  # the true label's weight in a target; at 0 the student also learns the teacher's errors
_STUDENT_BATCH_SIZE = 128
_TIMING_IMAGE_COUNTS = (32, 32, 128, 512, 2048, 5000)  # the first measurement includes compilation
_MIN_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Distillation:
    student: Ensemble
    teacher: Evaluation
    student_speed: float  # images per second
    teacher_speed: float

    def to_json(self) -> dict[str, Any]:
        assert self.student.result is not None
        teacher = self.teacher.to_json() | {"images_per_second": self.teacher_speed}
        return self.student.result.to_json() | {"images_per_second": self.student_speed, "teacher": teacher}


@with_option_keywords(DistillOptions)
def distill(options: DistillOptions) -> Distillation:
    """Train a one-member run on the probabilities of `run`. The training options apply to the student."""
    return distill_and_report(options, create_api_console(options.quiet))


def distill_and_report(options: DistillOptions, console: Console) -> Distillation:
    start_time = time.monotonic()
    student_options = TrainOptions(run=options.as_, members=1, **vars(options.to_subset(MemberOptions)))
    check_names_and_directories(student_options)
    if options.as_ is not None:
        check_name_available(options.root, options.as_)
    teacher_options = replace(options.to_subset(ModelOptions), model=options.teacher_model)
    teacher = RunMembers(open_run(options.root, options.run), options.step, teacher_options.models)
    if not all(teacher.metadata.data.sizes.values()):
        raise InputError(
            f"A student trains on every fold, so it needs a validation and a test split, and {teacher.run.name} "
            f"lacks one. Train a teacher without {format_option('folds')}."
        )
    dataset = teacher.load_dataset()
    student_options = _apply_student_defaults(student_options, teacher.config.models[0], len(dataset.train))

    get_engine().set_intra_op_threads(options.threads or 1)  # the teacher's members run first, in parallel
    console.print(Text(f"Predicting the training images with {teacher.run.name} at step {teacher.step}.", "yellow"))
    precision, images = teacher.config.feature_precision, dataset.train.images  # this precision's features are cached
    with closing(ProgressBar(console)) as bar, teacher.report_progress(bar):
        probabilities = teacher.predict_probabilities(teacher.checkpoint_keys, images, precision=precision)
    targets = (1 - HARD_LABEL_WEIGHT) * combine(probabilities)
    targets[np.arange(len(targets)), dataset.train.labels] += HARD_LABEL_WEIGHT
    origin = RunOrigin(teacher.run.name, teacher.step, teacher.member_count)
    distillation = setup.DistillationTargets(origin, targets, options.temperature)

    with open_listener(console, Path(student_options.logs)) as emit:
        with ExitStack() as stack:
            setup.check_new_run(student_options)
            selector = load_model_selector(student_options, weights=teacher.backbones)
            plan = setup.plan_run(setup.resolve_run_inputs(selector, dataset, teacher.metadata.data, emit, stack), emit)
            members = train_members(setup.create_new_run(plan, emit, stack, distillation), student_options, emit)
        evaluation = evaluate_members(members, student_options, emit, start_time)
    show_training(console, evaluation)

    student, ensemble = Ensemble(members, student_options, result=evaluation), Ensemble(teacher, teacher_options)
    teacher_evaluation = ensemble.evaluate(report=False)
    student_speed, teacher_speed = _measure_throughput(student, images), _measure_throughput(ensemble, images)
    console.print(build_distillation_table(teacher_evaluation, evaluation, teacher_speed, student_speed))
    return Distillation(student, teacher_evaluation, student_speed, teacher_speed)


def _apply_student_defaults(options: TrainOptions, teacher_config: ModelConfig, example_count: int) -> TrainOptions:
    """Default to more steps than a member, and shifts instead of dropout, so that the student fits the teacher."""
    if not expand_model_choices(options.models) and isinstance(teacher_config.architecture, UserArchitecture):
        examples = f"{format_option('model', 'fast')} or {format_option('model', teacher_config.name)}"
        raise InputError(f"Name the student's model, such as {examples}")
    models = expand_model_choices(options.models)[:1] or [teacher_config.name]
    fine_tune = options.fine_tune or (models == [teacher_config.name] and is_fine_tuned(teacher_config))
    head, steps = teacher_config.head, teacher_config.recipe.steps
    if head and not (fine_tune or expand_model_choices(options.models)):
        side = head.size[0] if head.size[0] == head.size[1] else None
        models = [str(BackboneChoice(teacher_config.name, side, head.layers))]  # these features are cached
    elif head and head.starts_from_ridge:  # few steps suffice only after that start
        recipe = get_default_hyperparameters(replace(head, starts_from_ridge=False), example_count, None)
        steps = max(steps, recipe.steps)
    options = replace(options, model=models, fine_tune=fine_tune)
    defaults: dict[str, Any] = {"steps": None if options.epochs else 3 * steps}
    if models[0] in TUNED_MODELS:
        defaults |= {"batch_size": _STUDENT_BATCH_SIZE, "dropout": 0.0}
        if options.augment is not False and teacher_config.name in TUNED_MODELS:
            augmentation = teacher_config.recipe.augmentation
            min_shift = 0.0 if augmentation == Augmentation() else LONG_RUN_SHIFT
            defaults |= asdict(augmentation) | {"shift": max(augmentation.shift, min_shift)}
    return replace(options, **{name: value for name, value in defaults.items() if getattr(options, name) is None})


def _measure_throughput(model: Ensemble, images: Images) -> float:
    """Return images per second, measured on larger samples until one takes `_MIN_TIMING_SECONDS`."""
    speeds: list[float] = []
    for count in _TIMING_IMAGE_COUNTS:
        sample, start_time = images[:count], time.perf_counter()
        model.predict(sample, adapt=False)
        seconds = time.perf_counter() - start_time
        speeds.append(len(sample) / seconds)
        if seconds > _MIN_TIMING_SECONDS and len(speeds) > 1:
            break
    return max(speeds)
