"""The compiled training step and its optimizers."""

import math
from collections.abc import Sequence

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.engines.interface import TrainStepConfig
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.tensorflow.backbones import list_tuned_variables
from ensemble.engines.tensorflow.backend import GPUS, keras, tf, wrap_inline_call
from ensemble.engines.tensorflow.network import BUILD_LOCK, build_network, get_input_spec
from ensemble.errors import InputError
from ensemble.models.specs import Augmentation, Hyperparameters

_EPSILON = 1e-7
_SLOT_NAMES = {"sgd": (), "rmsprop": ("velocity", "update"), "adam": ("momentum", "velocity"), "muon": ("momentum",)}
_MUON_MOMENTUM = 0.9
_MIN_STEPS_FOR_INLINE_CALL = 400  # in a search over many shorter runs, inline calls cost memory and save little time


class FusedOptimizer:
    """An optimizer on TensorFlow's fused update operations, with Keras's default constants."""

    def __init__(
        self, config: Hyperparameters, variables: dict[str, keras.Variable], tuned: Sequence[keras.Variable] = ()
    ) -> None:
        self.hyperparameters, self.variables = config, variables
        self.tuned_variable_ids = {id(variable) for variable in tuned}  # these get a lower learning rate
        self.update_rules = dict.fromkeys(variables, config.optimizer)
        if config.optimizer == "muon":  # Muon updates the hidden kernels, and Adam all other variables
            hidden_kernels = [name for name, variable in variables.items() if len(variable.shape) > 1][:-1]
            self.update_rules = {name: "muon" if name in hidden_kernels else "adam" for name in variables}
        self.slots = {
            f"{name}/{slot}": tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
            for name, variable in variables.items()
            for slot in _SLOT_NAMES[self.update_rules[name]]
        }

    def reset(self) -> None:
        for slot in self.slots.values():
            slot.assign(tf.zeros_like(slot))

    def apply(self, gradients: list[tf.Tensor | None], base_learning_rate: tf.Tensor, step: tf.Tensor) -> None:
        """Update the variables. `step` counts from 1."""
        config = self.hyperparameters
        beta1, beta2 = (tf.constant(beta) for beta in config.betas)
        adam_options = {"beta1": beta1, "beta2": beta2, "beta1_power": beta1**step, "beta2_power": beta2**step}
        adam_options["epsilon"] = tf.constant(_EPSILON)
        for (name, variable), gradient in zip(self.variables.items(), gradients, strict=True):
            if gradient is None:
                continue
            gradient, rule, handle = tf.convert_to_tensor(gradient), self.update_rules[name], variable.value.handle
            slots = [self.slots[f"{name}/{slot}"] for slot in _SLOT_NAMES[rule]]
            is_tuned = id(variable) in self.tuned_variable_ids
            learning_rate = base_learning_rate * config.tuning_share if is_tuned else base_learning_rate
            if config.weight_decay and len(variable.shape) > 1:
                variable.assign(variable * (1 - learning_rate * config.weight_decay))
            inputs = {"var": handle, "grad": gradient, "lr": learning_rate}
            if rule == "adam":
                tf.raw_ops.ResourceApplyAdam(m=slots[0].handle, v=slots[1].handle, **inputs, **adam_options)
            elif rule == "rmsprop":
                rmsprop_options = {"rho": 0.9, "momentum": 0.0, "epsilon": _EPSILON}
                tf.raw_ops.ResourceApplyRMSProp(ms=slots[0].handle, mom=slots[1].handle, **inputs, **rmsprop_options)
            else:
                direction = _compute_muon_direction(gradient, slots[0]) if rule == "muon" else gradient
                tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=learning_rate, delta=direction)
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))


class KerasOptimizerAdapter:
    """Gives the compiled optimizer of a user's model the interface of `FusedOptimizer`."""

    def __init__(self, hyperparameters: Hyperparameters, variables: dict[str, keras.Variable]) -> None:
        self.variables, self.keras_optimizer = list(variables.values()), create_keras_optimizer(hyperparameters)
        self.keras_optimizer.build(self.variables)
        self.slots = {f"model/{index:03d}": slot.value for index, slot in enumerate(self.keras_optimizer.variables)}
        self.initial_slot_values = [slot.numpy() for slot in self.slots.values()]  # some are nonzero

    def reset(self) -> None:
        for slot, value in zip(self.slots.values(), self.initial_slot_values, strict=True):
            slot.assign(value)

    def apply(self, gradients: list[tf.Tensor | None], learning_rate: tf.Tensor, _step: tf.Tensor) -> None:
        self.keras_optimizer.learning_rate.assign(learning_rate)
        self.keras_optimizer.apply(gradients, self.variables)


def create_keras_optimizer(hyperparameters: Hyperparameters) -> keras.optimizers.Optimizer:
    """Call the constructor instead of deserializing, so that a stored run cannot reference other code."""
    assert hyperparameters.keras_optimizer is not None
    class_name = hyperparameters.keras_optimizer["class_name"]
    optimizer_class = getattr(keras.optimizers, class_name, None)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, keras.optimizers.Optimizer)):
        raise InputError(f"The run's stored optimizer {class_name!r} is not a built-in Keras optimizer.")
    return optimizer_class(
        **hyperparameters.keras_optimizer["config"] | {"learning_rate": hyperparameters.learning_rate}
    )


def _compute_muon_direction(gradient: tf.Tensor, momentum: tf.Variable) -> tf.Tensor:
    """Return orthogonalized Nesterov momentum (Jordan et al., 2024), scaled to the magnitude of an Adam update."""
    velocity = momentum * _MUON_MOMENTUM + gradient
    momentum.assign(velocity)
    matrix = tf.reshape(gradient + velocity * _MUON_MOMENTUM, (-1, gradient.shape[-1]))
    matrix = matrix * tf.math.rsqrt(2 * tf.nn.l2_loss(matrix) + 1e-20)
    is_tall = matrix.shape[0] >= matrix.shape[1]
    # The Newton-Schulz iteration runs on the small Gram matrix, so the large matrix is multiplied only once.
    gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
    product = identity = tf.eye(gram.shape[0])
    for remaining in reversed(range(3)):
        factor = 3.4445 * identity + gram @ (2.0315 * gram - 4.775 * identity)
        product = factor if product is identity else product @ factor
        if remaining:
            gram = factor @ gram @ factor
    product *= 0.2 * math.sqrt(max(matrix.shape))
    return tf.reshape(matrix @ product if is_tall else product @ matrix, gradient.shape)


class TensorFlowTrainStep:
    def __init__(self, model_spec: ModelSpec, config: TrainStepConfig, weights: Tensors) -> None:
        self.hyperparameters, self.temperature = config.hyperparameters, config.temperature
        self.class_weights = config.class_weights
        self.network = build_network(model_spec, config.precision)
        self.network.load_weights(weights)  # before tracing, which freezes the weight copies that some layers keep
        trainable_ids = {id(variable) for variable in self.network.model.trainable_variables}
        self.trainable = {name: value for name, value in self.network.variables.items() if id(value) in trainable_ids}
        tuned = list_tuned_variables(self.network.model) if model_spec.backbone else []
        self.optimizer = (
            KerasOptimizerAdapter(self.hyperparameters, self.trainable)
            if self.hyperparameters.keras_optimizer
            else FusedOptimizer(self.hyperparameters, self.trainable, tuned)
        )
        self.slots = {name.replace("model/", "optimizer/", 1): slot for name, slot in self.optimizer.slots.items()}
        batch_size = self.hyperparameters.batch_size
        specs = map(tf.TensorSpec, [(batch_size, model_spec.num_classes), (batch_size, 8), (2,)])
        with BUILD_LOCK:
            function = tf.function(self._run_step, autograph=self.network.has_custom_code)
            self._function = function.get_concrete_function(get_input_spec(model_spec, batch_size), *specs)
        if self.hyperparameters.steps >= _MIN_STEPS_FOR_INLINE_CALL:
            self._function = wrap_inline_call(self._function)
        self._unused_transforms = tf.zeros((batch_size, 8))

    def train_batch(
        self, inputs: np.ndarray, targets: np.ndarray, transforms: np.ndarray | None, learning_rate: float, step: int
    ) -> tuple[float, float]:
        batch = tf.constant(inputs), tf.constant(targets)
        transforms = self._unused_transforms if transforms is None else tf.constant(transforms)
        loss, accuracy = self._function(*batch, transforms, tf.constant([learning_rate, step], tf.float32))
        return float(loss), float(accuracy)

    def _run_step(
        self, images: tf.Tensor, targets: tf.Tensor, transforms: tf.Tensor, schedule: tf.Tensor
    ) -> list[tf.Tensor]:
        """Return the loss and the accuracy. `schedule` contains the learning rate and the step number."""
        if not self.hyperparameters.views:  # views are already augmented
            images = apply_affine_transforms(images, transforms, self.hyperparameters.augmentation)
        variables = [variable.value for variable in self.trainable.values()]
        with tf.GradientTape() as tape:
            logits = self.network.compute_logits(images, training=True)
            loss = self._compute_loss(logits, targets)
        self.optimizer.apply(tape.gradient(loss, variables), *tf.unstack(schedule))
        is_correct = tf.argmax(logits, axis=1) == tf.argmax(targets, axis=1)
        return [loss, tf.reduce_mean(tf.cast(is_correct, tf.float32))]

    def _compute_loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        smoothing = self.hyperparameters.label_smoothing
        smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1] if smoothing else targets
        losses = -tf.reduce_sum(smoothed * tf.nn.log_softmax(logits / self.temperature), axis=1) * self.temperature**2
        if self.class_weights is not None:
            losses *= tf.reduce_sum(targets * self.class_weights, axis=1)
        penalties = [tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in self.network.model.losses]
        return sum(penalties, tf.reduce_mean(losses))

    def load_state(self, tensors: Tensors, reset_optimizer: bool) -> None:
        self.network.load_weights(tensors)
        if reset_optimizer:
            self.optimizer.reset()
        else:
            for name, slot in self.slots.items():
                slot.assign(tensors[name])

    def get_state(self) -> Tensors:
        return self.network.get_weights() | {name: slot.numpy() for name, slot in self.slots.items()}


def apply_affine_transforms(images: tf.Tensor, transforms: tf.Tensor, limits: Augmentation) -> tf.Tensor:
    """Transform `images`, filling out-of-bounds pixels with the nearest edge value."""
    if limits.rotate or limits.zoom:
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=tf.cast(images, tf.float32),
            transforms=transforms,
            output_shape=images.shape[1:3],
            interpolation="BILINEAR",
            fill_mode="NEAREST",
            fill_value=0.0,
        )
    if limits.shift or limits.flip:  # gathering whole rows and columns is much faster than interpolating
        if GPUS:  # there is no GPU kernel that gathers uint8
            images = tf.cast(images, tf.float32)
        for axis, scale, offset in (
            (1, transforms[:, 4:5], transforms[:, 5:6]),
            (2, transforms[:, 0:1], transforms[:, 2:3]),
        ):
            size = images.shape[axis]
            indices = tf.clip_by_value(scale * np.arange(size, dtype=np.float32) + offset, 0, size - 1)
            images = tf.gather(images, tf.cast(indices, tf.int32), axis=axis, batch_dims=1)
    return images
