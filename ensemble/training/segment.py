"""The training loop, which advances a member from one checkpoint to the next."""

import copy
import math
import time
from dataclasses import replace
from typing import Self

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.engines.interface import TrainStep, TrainStepConfig, get_engine
from ensemble.engines.predictor import Predictor, ReplicaPool
from ensemble.errors import Diverged, EnsembleError
from ensemble.evaluation.metrics import compute_metrics
from ensemble.models.specs import Augmentation
from ensemble.runs.checkpoint import VALIDATION_PROBABILITIES_KEY, Checkpoint, History
from ensemble.runs.config import RunConfig
from ensemble.training.job import Job, Segment, SegmentChannel
from ensemble.training.lr_schedule import compute_augmentation_limits, compute_learning_rates
from ensemble.training.sampler import BatchSampler, RandomStream, create_rng, sample_affine_transforms

_METRIC_RECORDS_PER_SAVE = 10


class SegmentRunner:
    """A job's compiled models in one process. Any number of threads may run segments at once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.train_step_pools: list[ReplicaPool[TrainStep]] = [ReplicaPool() for _ in job.model_specs]
        self.predictors = [Predictor(model_spec) for model_spec in job.model_specs]

    def with_config(self, config: RunConfig) -> Self:
        """Return a runner that shares the compiled models. `config` may differ only in its members and schedule."""
        runner = copy.copy(self)
        runner.job = replace(self.job, config=config)
        return runner

    def run(self, segment: Segment, channel: SegmentChannel) -> Checkpoint:
        try:
            return self._run(segment, channel)
        except get_engine().runtime_errors as error:
            cause = getattr(error, "message", "it ran out of memory")
            raise EnsembleError(f"Member {segment.start.member} cannot be trained: {cause}.") from None

    def _run(self, segment: Segment, channel: SegmentChannel) -> Checkpoint:
        start = segment.start
        model_index = self.job.config.get_model_index(start.member)
        pool = self.train_step_pools[model_index]
        with pool.acquire(lambda: self._create_train_step(model_index, start.tensors)) as train_step:
            train_step.load_state(start.tensors, reset_optimizer=start.step == 0)
            step, history = self._train(train_step, segment, channel)
            checkpoint = Checkpoint(start.member, step, train_step.get_state(), history)
        _check_finite(checkpoint, *checkpoint.tensors.values())
        if step < segment.stop_step:
            return checkpoint
        channel.set_fallback_checkpoint(checkpoint)
        return self._validate(checkpoint, model_index, channel)

    def _create_train_step(self, model_index: int, weights: Tensors) -> TrainStep:
        config, spec = self.job.config, self.job.model_specs[model_index]
        hyperparameters = config.models[model_index].recipe
        step_config = TrainStepConfig(hyperparameters, config.precision, config.softening, self.job.class_weights)
        return get_engine().create_train_step(spec, step_config, weights)

    def _train(self, train_step: TrainStep, segment: Segment, channel: SegmentChannel) -> tuple[int, History]:
        job, config, hyperparameters = self.job, segment.config, self.job.config.get_model(segment.start.member).recipe
        member, step, history = segment.start.member, segment.start.step, segment.start.history
        height, width, _ = job.model_specs[0].shape
        inputs = job.inputs[config.get_model_index(member)].train
        subset = job.get_train_indices(member)
        sampler = BatchSampler(config.seed, member, len(job.labels), hyperparameters.batch_size, config.bagging, subset)
        record_interval = max(1, config.save_every // _METRIC_RECORDS_PER_SAVE)
        deadline = time.monotonic() + segment.max_seconds
        steps = range(step, segment.stop_step)
        learning_rates = compute_learning_rates(config, member, steps)
        augmentation_limits = compute_augmentation_limits(config, member, steps)

        for learning_rate, limits in zip(learning_rates, augmentation_limits, strict=True):
            if channel.should_stop():
                break
            indices = sampler.get_batch_indices(step)
            targets, transforms = job.get_targets(indices, job.config.softening), None
            if hyperparameters.augmentation != Augmentation():
                rng = create_rng(config.seed, member, RandomStream.AUGMENTATION, step)
                if hyperparameters.views:
                    indices = indices + len(job.labels) * rng.integers(1 + hyperparameters.views, size=len(indices))
                else:
                    transforms = sample_affine_transforms(limits, rng, len(indices), height, width)
            step += 1
            loss, accuracy = train_step.train_batch(inputs[indices], targets, transforms, learning_rate, step)
            if not math.isfinite(loss):
                raise Diverged(f"Member {member} diverged: its loss is not finite at step {step}.")

            history = history.with_step(loss, accuracy)
            if step % record_interval == 0:
                history = history.with_record(step)
            # The latest averaged record is less noisy than this batch's metrics.
            channel.report(member, (step, *history.training[-1][1:]) if history.training else (step, loss, accuracy))
            if time.monotonic() > deadline or step - segment.start.step >= segment.max_steps:
                break
        return step, history.with_record(step) if step == segment.stop_step else history

    def _validate(self, checkpoint: Checkpoint, model_index: int, channel: SegmentChannel) -> Checkpoint:
        (images, labels), batches = self.job.get_validation_data(checkpoint.member), []
        for batch in self.predictors[model_index].predict_batches(checkpoint.weights, images, range(len(images))):
            if channel.should_stop():
                return checkpoint  # saved without a score, which is computed on resume
            batches.append(batch)
        probabilities = np.concatenate(batches)
        _check_finite(checkpoint, probabilities)
        metrics = compute_metrics(probabilities, labels)
        step, tensors = checkpoint.step, checkpoint.tensors | {VALIDATION_PROBABILITIES_KEY: probabilities}
        earlier = [record for record in checkpoint.history.validation if record[0] < step]
        history = replace(checkpoint.history, validation=(*earlier, (step, metrics.nll, metrics.accuracy)))
        return Checkpoint(checkpoint.member, step, tensors, history)


def _check_finite(checkpoint: Checkpoint, *tensors: np.ndarray) -> None:
    if not all(np.isfinite(tensor).all() for tensor in tensors):
        member, step = checkpoint.member, checkpoint.step
        raise Diverged(f"Member {member} diverged: its weights or outputs are not finite at step {step}.")
