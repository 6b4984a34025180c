"""The options of every command. A value of None selects the default of the model or of the run."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from datetime import timedelta
from functools import partial
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any

from ensemble.errors import InputError
from ensemble.option_fields import Options, Panel, create_value_error, declare_option
from ensemble.option_formatting import format_option
from ensemble.system import normalize_local_path, normalize_storage_path

PathLike = str | os.PathLike[str]
Source = PathLike | tuple[Any, Any]  # a name, a path, (images, labels) or ((x_train, y_train), (x_test, y_test))
ImageInputs = Any  # a path, several paths, or an array of one or more images
ModelChoice = str | Callable[..., Any]  # a built-in model's name, file.py:name, module:name, or a builder
ModelChoices = ModelChoice | Sequence[ModelChoice] | None
Step = int | str | None  # a number, "best", or None for the latest step that every member has

DEFAULT_CHECKPOINTS_DIRECTORY, DEFAULT_LOGS_DIRECTORY = Path("checkpoints"), Path("logs")
NO_GROUPING = "none"  # as `group_column`
MAX_IMAGE_SIDE = 4096
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_OPTIMIZERS = ("adam", "muon", "rmsprop", "sgd")
_PRECISIONS = ("auto", "float32", "bfloat16")
_METRICS = ("accuracy", "balanced-accuracy", "nll", "auroc")
_COMBINE_RULES = ("mean", "logits", "vote", "greedy")
_LABEL_SOURCES = ("folders", "tables", "name-start", "name-end")

# Options that several classes declare.
_declare_user_model = partial(
    declare_option, "The run's model, required if it has custom code.", "FILE.py:NAME", repeats=True
)
_declare_weights = partial(declare_option, "Load backbones from this directory, not the hub.", "DIRECTORY", Panel.FILES)
_declare_adapt = partial(declare_option, "Do not invert and center inputs to match MNIST.", default=True, negated=True)
_declare_coverage = partial(declare_option, "Predict label sets that contain the true class with probability P.", "P")
_declare_force = partial(declare_option, "Overwrite a file that this program did not write.", default=False)


def _parse_image_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?:[xX×,](\d+))?", text):
        return int(match[1]), int(match[2] or match[1])
    raise create_value_error("image_size", "a side length such as 48, or a height and width such as 48x64", text)


def _parse_dropout_rates(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise create_value_error("dropout", "one or more rates, such as 0.3 or 0.3,0.3,0.5", text) from None


def _parse_time_limit(limit: str | float | timedelta) -> float:
    """Return `limit` in seconds. A string needs a unit, since a bare number could also mean minutes."""
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)\s*"
    if isinstance(limit, str) and re.fullmatch(f"(?:{pattern})+", limit.lower()):
        terms = re.findall(rf"{pattern}(?![a-z])", limit.lower())
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in terms)
    elif isinstance(limit, timedelta):
        seconds = limit.total_seconds()
    elif isinstance(limit, Real):
        seconds = float(limit)
    else:
        raise create_value_error("time_limit", "a duration with its unit, such as 90s, 10m or 2h", limit)
    if not 10 <= seconds <= 365 * _SECONDS_PER_UNIT["d"]:
        raise create_value_error("time_limit", "from 10s, which startup and shutdown need, to a year", limit)
    return seconds


def _parse_class_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


@dataclass(frozen=True, kw_only=True)
class DirectoryOptions(Options):
    checkpoints: PathLike = declare_option(
        "Directory that stores the runs, or s3://bucket/prefix. Default: ./checkpoints.",
        "DIRECTORY|URL",
        Panel.FILES,
        default=DEFAULT_CHECKPOINTS_DIRECTORY,
    )
    logs: PathLike = declare_option(
        "TensorBoard logs and reports. Default: ./logs.", "DIRECTORY", Panel.FILES, default=DEFAULT_LOGS_DIRECTORY
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "checkpoints", normalize_storage_path(self.checkpoints))

    @property
    def root(self) -> Path:
        """`checkpoints` as a Path. A bucket URL loses one slash, and `is_url` still recognizes it."""
        return Path(self.checkpoints)


@dataclass(frozen=True)
class RunOptions(DirectoryOptions):
    run: str | None = declare_option(
        "Name of the run. Default: the most recently trained run, unless the command requires --run.", "NAME"
    )


@dataclass(frozen=True)
class StepOptions(RunOptions):
    step: Step = declare_option("Checkpoint step, or 'best'. Default: the latest step that every member has.", "STEP")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(DirectoryOptions):
    model: ModelChoices = _declare_user_model()

    @property
    def models(self) -> list[ModelChoice]:
        return [self.model] if isinstance(self.model, str) or callable(self.model) else list(self.model or ())

    def get_load_options(self) -> dict[str, Any]:
        """Return the options that a later command needs to load this run. Built-in models are omitted."""
        are_strings = all(isinstance(model, str) for model in self.models)
        models = self.models if are_strings and any(":" in str(model) for model in self.models) else None
        return {"model": models, **self.to_subset(DirectoryOptions).get_non_default()}


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions, StepOptions):
    pass


@dataclass(frozen=True)
class ModelFileOptions(Options):
    model_file: PathLike | Sequence[PathLike] | None = declare_option(
        "Use this .keras model instead of a run. Repeat it for an ensemble.", "FILE", Panel.MODEL_FILES, repeats=True
    )
    _: KW_ONLY
    classes: Sequence[str] | None = declare_option(  # Python also accepts the comma-separated string
        "Class names in output order, such as cat,dog.", "NAMES", Panel.MODEL_FILES, parse=_parse_class_names
    )
    max_pixel: int | None = declare_option(
        "Maximum input value. Default: 1, unless the model rescales it.", "1|255", Panel.MODEL_FILES, choices=(1, 255)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.classes, str):
            object.__setattr__(self, "classes", _parse_class_names(self.classes))

    @property
    def paths(self) -> list[Path]:
        files = self.model_file or ()
        return [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    label_column: str | None = declare_option("Table column that contains the labels.", "NAME", Panel.DATA, fixed=True)
    labels_from: str | None = declare_option(
        "Label source, if the data has several: folders (class directories), tables, or the file name's "
        "start or end (name-start, name-end).",
        "SOURCE",
        Panel.DATA,
        fixed=True,
        choices=_LABEL_SOURCES,
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions(LabelOptions):
    image_size: tuple[int, int] | None = declare_option(  # Python also accepts one int
        "48, or 48x64 (height x width). Default: automatic.", "SIZE", Panel.DATA, fixed=True, parse=_parse_image_size
    )
    channels: int | None = declare_option(
        "1 for grayscale, 3 for color. Default: same as the images.", "N", Panel.DATA, fixed=True, choices=(1, 3)
    )
    group_column: str | None = declare_option(
        "Keep rows with the same value in this table column in one split. Default: groups are detected. "
        "none groups only duplicates.",
        "NAME|none",
        Panel.DATA,
        fixed=True,
    )
    group_pattern: str | None = declare_option(
        "The first capture group in an image's relative path is its group id.", "REGEX", Panel.DATA, fixed=True
    )
    folds: int | None = declare_option(
        "Use K-fold cross-validation instead of creating splits.", "K", Panel.ENSEMBLE, limits=(2, 100), fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size is not None:
            size = (self.image_size,) * 2 if isinstance(self.image_size, int) else tuple(self.image_size)
            if len(size) != 2 or not all(1 <= side <= MAX_IMAGE_SIDE for side in size):
                raise create_value_error("image_size", f"a height and a width from 1 to {MAX_IMAGE_SIDE}", size)
            object.__setattr__(self, "image_size", size)
        if self.group_pattern is not None:
            try:
                detail = None if re.compile(self.group_pattern).groups else "with a capture group"
            except re.error as error:
                detail = f"({error})"
            if detail:
                raise create_value_error("group_pattern", f"a regular expression {detail}", self.group_pattern)
            if self.group_column is not None:
                raise InputError(f"Pass {format_option('group_pattern')} or {format_option('group_column')}, not both.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(DataOptions):
    test_data: Source | None = declare_option("A separate test set.", "PATH", Panel.DATA)


@dataclass(frozen=True, kw_only=True)
class MemberOptions(ModelOptions):
    """The training options that `train` and `distill` share."""

    seed: int | None = declare_option(
        "Random seed. It does not affect the splits. Default: 0.", "N", limits=(0, 2**63 - 1), fixed=True
    )

    steps: int | None = declare_option("Total training steps per member.", "N", Panel.RECIPE, limits=(1, 10**8))
    epochs: float | None = declare_option("Total epochs, instead of --steps.", "N", Panel.RECIPE, limits=(1e-6, 1e6))
    batch_size: int | None = declare_option("Images per step.", "N", Panel.RECIPE, limits=(1, 65_536), fixed=True)
    learning_rate: float | None = declare_option("Peak learning rate.", "RATE", Panel.RECIPE, limits=(1e-30, 1e38))
    optimizer: str | None = declare_option(
        "adam, muon, rmsprop or sgd.", "NAME", Panel.RECIPE, choices=_OPTIMIZERS, fixed=True
    )
    schedule: str | None = declare_option(
        "constant, or cycle (warmup, then decay to 0).", "NAME", Panel.RECIPE, choices=("constant", "cycle"), fixed=True
    )
    dropout: float | Sequence[float] | None = declare_option(
        "Dropout rate, or one per layer: 0.3,0.3,0.5.", "RATES", Panel.RECIPE, fixed=True, parse=_parse_dropout_rates
    )
    fine_tune: bool = declare_option(
        "Also train the last blocks of pretrained backbones.", panel=Panel.RECIPE, default=False, fixed=True
    )
    weights: PathLike | None = _declare_weights()
    class_weights: bool = declare_option(
        "Weight the loss by inverse class frequency.", panel=Panel.DATA, default=False, fixed=True
    )

    shift: float | None = declare_option(
        "Maximum shift, as a fraction of the image size.", "FRACTION", Panel.AUGMENTATION, limits=(0, 0.5), fixed=True
    )
    rotate: float | None = declare_option(
        "Maximum rotation.", "DEGREES", Panel.AUGMENTATION, limits=(0, 180.0), fixed=True
    )
    zoom: float | None = declare_option(
        "Maximum zoom, in or out.", "FRACTION", Panel.AUGMENTATION, limits=(0, 0.5), fixed=True
    )
    flip: bool | None = declare_option("Randomly flip images horizontally.", panel=Panel.AUGMENTATION, fixed=True)
    augment: bool | None = declare_option("Disable all augmentation.", panel=Panel.AUGMENTATION, negated=True)

    save_every: int | None = declare_option(
        "Steps between checkpoints. Default: 500, or fewer in a short run.", "N", Panel.SAVING, limits=(1, 10**8)
    )
    keep: int | None = declare_option(
        "Keep the latest N checkpoints per member, or all if 0. Default: 10.", "N", Panel.SAVING, limits=(0, 10**6)
    )
    milestones: bool | None = declare_option(
        "Do not keep milestone checkpoints (steps 1000, 2000, 4000 and so on).", panel=Panel.SAVING, negated=True
    )

    workers: int | None = declare_option(
        "Number of members to train in parallel. It does not affect results.", "N", Panel.MACHINE, limits=(1, 1024)
    )
    threads: int | None = declare_option(
        "Threads per operation. It affects floating-point rounding.", "N", Panel.MACHINE, limits=(1, 1024), fixed=True
    )
    precision: str = declare_option(
        "auto (default), float32 or bfloat16.", "TYPE", Panel.MACHINE, default="auto", choices=_PRECISIONS, fixed=True
    )
    # Python also accepts a Dask Client.
    cluster: Any = declare_option("Train on a Dask cluster, such as tcp://HOST:8786.", "ADDRESS", Panel.MACHINE)
    quiet: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= dropout_rate < 1 for dropout_rate in self.dropout_rates):
            raise create_value_error("dropout", "at least 0 and less than 1", self.dropout)
        if self.steps and self.epochs:
            raise InputError(f"Pass {format_option('steps')} or {format_option('epochs')}, not both.")
        for name in ("shift", "rotate", "zoom", "flip"):
            if self.augment is False and getattr(self, name):
                raise InputError(f"{format_option('augment', False)} contradicts {format_option(name)}.")

    @property
    def dropout_rates(self) -> tuple[float, ...]:
        return (self.dropout,) if isinstance(self.dropout, int | float) else tuple(self.dropout or ())


@dataclass(frozen=True)
class TrainOptions(SourceOptions, MemberOptions):
    data: Source | None = declare_option("mnist (default), fashion-mnist, cifar10, a directory or a file.", "DATA")
    _: KW_ONLY
    members: int | None = declare_option(
        "Number of models in the ensemble. Default: 5. Increase it to grow a resumed run.", "N", limits=(1, 1000)
    )
    model: ModelChoices = declare_option(
        "auto (default), pretrained, mobilenet, dinov2, convnext, fast, best, softmax, mlp, dnn, cnn2, "
        "cnn2-dense, classic, or file.py:name. Repeat it to mix models. A backbone also accepts an input size and "
        "feature layers, as in mobilenet@128/block12+pooled.",
        "NAME",
        repeats=True,
    )
    run: str | None = declare_option("Name of the run. Default: run-N, or the latest run when resuming.", "NAME")

    time_limit: str | float | timedelta | None = declare_option(  # Python also accepts a number of seconds
        "Finish the whole command within this time, such as 90s, 10m or 2h.", "TIME", parse=str
    )
    replan: str | None = declare_option(
        "Change the total steps mid-run: 800:1500 sets 1500 at step 800.", "STEP:TOTAL,...", Panel.RECIPE, fixed=True
    )

    resume: bool = declare_option("Continue from the latest valid checkpoints.", panel=Panel.RESUMING, default=False)
    resume_or_start: bool = declare_option(
        "Resume the run that --run names, or start it if it does not exist.", panel=Panel.RESUMING, default=False
    )
    restore_step: Step = declare_option(
        "Continue from this step, in a branch if later ones exist.", "STEP", Panel.RESUMING
    )
    as_: str | None = declare_option("Name of the branch that --restore-step creates.", "NAME", Panel.RESUMING)
    init_from: str | None = declare_option(
        "Initialize from another run's weights, to train on additional data.", "RUN", Panel.RESUMING, fixed=True
    )

    metric: str | None = declare_option(
        "Validation metric that selects the 'best' step: accuracy (default), balanced-accuracy, nll or auroc.",
        "NAME",
        Panel.SAVING,
        choices=_METRICS,
        fixed=True,
    )
    bagging: bool = declare_option(
        "Train members on bootstrap samples.", panel=Panel.ENSEMBLE, default=False, fixed=True
    )
    cycles: int | None = declare_option(
        "Train a snapshot ensemble with N learning rate cycles.", "N", Panel.ENSEMBLE, limits=(1, 1000), fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        modes = [name for name in ("resume", "resume_or_start", "restore_step") if name in self.get_non_default()]
        if len(modes) > 1:
            raise InputError(f"Pass only one of {' and '.join(map(format_option, modes))}.")
        if self.resume_or_start and self.run is None:
            run_option = format_option("run", "NAME")
            raise InputError(f"{format_option('resume_or_start')} requires {run_option}, so that retries use one run.")
        if self.as_ is not None and self.restore_step is None:
            hint = f"To name a new run, pass {format_option('run')}."
            raise InputError(f"{format_option('as_')} names a branch of {format_option('restore_step')}. {hint}")
        if self.folds:
            self._reject_conflicts("folds", "trains every member from scratch", "bagging", "cycles", "init_from")
        if self.cycles and self.schedule == "constant":
            raise InputError(f"{format_option('cycles')} contradicts {format_option('schedule', 'constant')}.")
        if self.members and self.members < len(self.models):
            raise create_value_error("members", f"at least the number of models ({len(self.models)})", self.members)
        if self.time_limit_seconds:
            self._reject_conflicts("time_limit", "chooses the steps", "steps", "epochs", "replan")
        if self.replan is not None:
            self._validate_replan()

    @property
    def time_limit_seconds(self) -> float | None:
        return None if self.time_limit is None else _parse_time_limit(self.time_limit)

    @property
    def replanned_totals(self) -> list[tuple[int, int]]:
        return [(int(step), int(total)) for step, total in re.findall(r"(\d+):(\d+)", self.replan or "")]

    def _reject_conflicts(self, name: str, reason: str, *conflicting_names: str) -> None:
        for conflict in conflicting_names:
            if getattr(self, conflict):
                raise InputError(
                    f"{format_option(name)} {reason}, so it cannot be used with {format_option(conflict)}."
                )

    def _validate_replan(self) -> None:
        if not self.steps:
            raise InputError(f"{format_option('replan')} requires {format_option('steps')}, the initial total.")
        is_ordered = all(
            previous_step < step <= previous_total and max(step, 1) <= total <= 10**8
            for (previous_step, previous_total), (step, total) in pairwise([(-1, self.steps), *self.replanned_totals])
        )
        if not (re.fullmatch(r"\d+:\d+(,\d+:\d+)*", str(self.replan)) and is_ordered):
            expected = "increasing steps that the run reaches, each with a total of at least that step"
            raise create_value_error("replan", f"{expected}, such as 800:1500,1200:1400", self.replan)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(MemberOptions, StepOptions):
    as_: str | None = declare_option("Name of the student's run. Default: run-N.", "NAME")
    model: ModelChoice | None = declare_option("The student's model. Default: the teacher's model.", "NAME")
    teacher_model: ModelChoices = _declare_user_model()
    temperature: float = declare_option(
        "Temperature that softens the teacher's probabilities. Default: 2.", "T", default=2.0, limits=(0.1, 100.0)
    )


@dataclass(frozen=True)
class AuditOptions(SourceOptions):
    data: Source = "mnist"
    _: KW_ONLY
    model: ModelChoices = declare_option("Model to cross-validate, as in train. Default: auto.", "NAME", repeats=True)
    seed: int | None = declare_option("Random seed. Default: 0.", "N", limits=(0, 2**63 - 1))
    weights: PathLike | None = _declare_weights()
    logs: PathLike = declare_option(
        "Directory for the report. Default: ./logs.", "DIRECTORY", Panel.FILES, default=DEFAULT_LOGS_DIRECTORY
    )
    quiet: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "data", normalize_local_path(self.data))


@dataclass(frozen=True, kw_only=True)
class CombineOptions(Options):
    combine: str = declare_option(
        "mean (default), logits, vote or greedy.", "RULE", Panel.COMBINING, default="mean", choices=_COMBINE_RULES
    )
    max_members: int | None = declare_option("With --combine greedy: select at most N members.", "N", Panel.COMBINING)
    all_checkpoints: bool = declare_option(
        "With --combine greedy: select from all retained checkpoints.", panel=Panel.COMBINING, default=False
    )
    calibrate: bool = declare_option(
        "Apply temperature scaling, fitted on the validation split.", panel=Panel.COMBINING, default=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.combine != "greedy" and (self.max_members is not None or self.all_checkpoints):
            greedy = format_option("combine", "greedy")
            raise InputError(f"{format_option('max_members')} and {format_option('all_checkpoints')} require {greedy}.")

    @property
    def needs_fitting(self) -> bool:
        return self.combine == "greedy" or self.calibrate


@dataclass(frozen=True)
class EvaluateOptions(CombineOptions, LabelOptions):
    data: Source | None = declare_option(
        "Evaluate on this labeled dataset, excluding training images and their near-duplicates.", "DATA"
    )
    _: KW_ONLY
    split: str | None = declare_option("Split to evaluate: test (default), validation or train.", "NAME")
    unfamiliar: ImageInputs = declare_option("Measure out-of-distribution detection on these images.", "DATA")
    coverage: float | None = _declare_coverage()
    adapt: bool = _declare_adapt()
    report: bool = True
    progress: Callable[..., None] | None = None


@dataclass(frozen=True)
class PredictOptions(CombineOptions):
    images: ImageInputs = ()
    _: KW_ONLY
    coverage: float | None = _declare_coverage()
    adapt: bool = _declare_adapt()
    out: PathLike | None = declare_option("Write all predictions to this .csv or .json file.", "FILE")
    submission: PathLike | None = declare_option("Format --out like this sample submission of a competition.", "FILE")
    force: bool = _declare_force()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "images", normalize_local_path(self.images))
        if self.submission and not str(self.out).lower().endswith(".csv"):
            example = format_option("out", "submission.csv")
            raise InputError(f"{format_option('submission')} requires a CSV output file, such as {example}.")
        if self.out and not str(self.out).lower().endswith((".csv", ".json")):
            raise create_value_error("out", "a .csv or .json file", str(self.out))


@dataclass(frozen=True)
class ExportOptions(CombineOptions):
    out: PathLike = declare_option("Output file, or output directory for savedmodel.", "PATH", default=MISSING)
    format: str | None = declare_option("keras, savedmodel, litert or onnx. Default: inferred from --out.", "NAME")
    _: KW_ONLY
    member: int | None = declare_option("Export only the member with this index.", "N")
    force: bool = _declare_force()
