"""The Keras class of all built-in models, with faster forms of convolution, batch normalization and dropout.

The Fourier and Winograd convolutions use the layout (height, width, batch, channels), in which every stage and its
gradient is a matrix product. On a CPU, that is faster than oneDNN's direct kernels on small feature maps.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ensemble.engines.tensorflow.backend import GPUS, has_native_cpu_bfloat16, keras, tf
from ensemble.models.specs import Block, BuiltInArchitecture, Shape

Initializer = str | Callable[..., np.ndarray]
BATCH_NORM_EPSILON = 1e-3
BATCH_NORM_MOMENTUM = 0.9  # with Keras's 0.99, the statistics lag behind the weights in a short run
# A Winograd tile size is the maximum number of outputs per axis computed together. Larger is faster and less accurate.
INFERENCE_TILE_SIZE = 5  # a relative error of 1e-6, so that predictions match those of exported models
_PIXEL_CORRELATION = 0.85  # between adjacent pixels, and between color channels


def convolve_fourier(maps: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """Apply a 3×3 kernel with 1/4 of the multiplications. Unlike Winograd's method, this is accurate in bfloat16."""
    height, width, batch, channels = maps.shape
    margin = 1 if padding == "same" else 0
    matrices = _compute_fourier_transforms(height, width, margin)
    forward, kernel_forward, inverse = (matrix.astype(maps.dtype.as_numpy_dtype) for matrix in matrices)
    spectrum = tf.reshape(tf.matmul(forward, tf.reshape(maps, (height * width, -1))), (len(forward), -1, channels))
    kernel_spectrum = tf.reshape(tf.matmul(kernel_forward, tf.reshape(kernel, (9, -1))), (-1, *kernel.shape[2:]))
    maps = tf.matmul(inverse, tf.reshape(tf.matmul(spectrum, kernel_spectrum), (len(forward), -1)))
    return tf.reshape(maps, (height + 2 * margin - 2, width + 2 * margin - 2, batch or -1, kernel.shape[-1]))


@cache
def _compute_fourier_transforms(height: int, width: int, margin: int) -> tuple[np.ndarray, ...]:
    """Return the input, kernel and inverse transforms. The convolution is circular, so one margin pads both edges."""
    rows, columns = height + margin, width + margin
    grids = [
        (np.arange(height), np.arange(width)),
        (margin - np.arange(3),) * 2,
        (-np.arange(height + 2 * margin - 2), -np.arange(width + 2 * margin - 2)),
    ]
    products = []
    for row, column in itertools.product(range(rows), range(columns)):
        conjugate = (-row % rows, -column % columns)
        if conjugate < (row, column):  # redundant for real inputs
            continue
        bases = [np.exp(-2j * np.pi * np.add.outer(row * y / rows, column * x / columns)).ravel() for y, x in grids]
        # A complex product takes three real products, of the projections at 0, 120 and 240 degrees.
        phases, weight = ([1], 1.0) if conjugate == (row, column) else (np.exp(2j * np.pi * np.arange(3) / 3), 8 / 3)
        for phase in phases:
            forward, kernel_forward, inverse = ((basis * phase).real for basis in bases)
            products.append((forward, kernel_forward, inverse * weight / (rows * columns)))
    forward, kernel_forward, inverse = map(np.array, zip(*products, strict=True))
    return forward, kernel_forward, inverse.T.copy()


def apply_batch_norm(maps: tf.Tensor, variables: Sequence[keras.Variable], training: bool) -> tf.Tensor:
    """Normalize in one or two passes over `maps`, where Keras's layer takes a dozen operations."""
    gamma, beta, mean, variance = variables
    if not training:
        scale = gamma.value * tf.math.rsqrt(variance.value + BATCH_NORM_EPSILON)
        shift = beta.value - mean.value * scale
        return tf.nn.bias_add(maps * tf.cast(scale, maps.dtype), tf.cast(shift, maps.dtype))
    is_dense = len(maps.shape) == 2
    result, new_mean, new_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.reshape(maps, (-1, 1, 1, maps.shape[-1])) if is_dense else maps,
        scale=gamma.value,
        offset=beta.value,
        mean=mean.value,
        variance=variance.value,
        epsilon=BATCH_NORM_EPSILON,
        exponential_avg_factor=1 - BATCH_NORM_MOMENTUM,
        is_training=True,
    )
    mean.assign(new_mean)
    variance.assign(new_variance)
    return tf.reshape(result, (-1, maps.shape[-1])) if is_dense else result


def apply_relu_dropout(maps: tf.Tensor, dropout_rate: float, seed_generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Use one random byte per unit instead of four, which rounds `dropout_rate` to a multiple of 1/256."""
    threshold = min(round(dropout_rate * 256), 255)
    shape = maps.shape if maps.shape.is_fully_defined() else tf.shape(maps)
    unit_count = math.prod(shape) if maps.shape.is_fully_defined() else tf.size(maps)
    integer_count, seed = (unit_count + 3) // 4, tf.cast(seed_generator.next(), tf.int64)
    random_integers = tf.random.stateless_uniform([integer_count], seed, None, None, tf.uint32, alg="philox")
    random_bytes = tf.reshape(tf.reshape(tf.bitcast(random_integers, tf.uint8), [-1])[:unit_count], shape)
    scaled_mask = tf.cast(random_bytes >= threshold, maps.dtype) * (256 / (256 - threshold))
    # The ReLU and the dropout mask are one factor in both the forward and the backward pass.
    return maps * tf.stop_gradient(tf.raw_ops.ReluGrad(gradients=scaled_mask, features=maps))


def get_training_tile_size(dropout: float) -> int:
    """The relative error is 0.002 at 12 (less than bfloat16) and 0.02 at 14, against 0.5 for a dropout rate of 0.2."""
    return 14 if dropout >= 0.2 else 12


def convolve_winograd(maps: tf.Tensor, kernel: tf.Tensor, padding: str, max_tile_size: int) -> tf.Tensor:
    """Apply a 3×3 kernel with 1/3 of the multiplications."""
    margin = 1 if padding == "same" else 0
    (rows_in, rows_kernel, rows_out), (columns_in, columns_kernel, columns_out) = (
        _compute_winograd_transforms(size, margin, max_tile_size) for size in maps.shape[:2]
    )
    transformed_kernel = tf.matmul(np.kron(rows_kernel, columns_kernel), tf.reshape(kernel, (9, -1)))
    transformed_kernel = tf.reshape(transformed_kernel, (len(rows_in), len(columns_in), *kernel.shape[2:]))
    products = tf.matmul(_apply_winograd_transform(maps, rows_in, columns_in), transformed_kernel)
    return _apply_winograd_transform(products, rows_out, columns_out)


def _apply_winograd_transform(maps: tf.Tensor, rows: np.ndarray, columns: np.ndarray) -> tf.Tensor:
    height, width, batch, channels = maps.shape
    maps = tf.matmul(rows, tf.reshape(maps, (height, -1)))
    maps = tf.matmul(columns, tf.reshape(maps, (len(rows), width, -1)))
    return tf.reshape(maps, (len(rows), len(columns), batch or -1, channels))


@cache
def _compute_winograd_transforms(size: int, margin: int, max_tile_size: int) -> tuple[np.ndarray, ...]:
    """Return the input, kernel and output transforms for one axis, including tiling and padding."""
    output_count = size + 2 * margin - 2
    tile_count = math.ceil(output_count / max_tile_size)
    tile_size = math.ceil(output_count / tile_count)
    point_count = tile_size + 2

    def evaluate_basis(term_count: int) -> np.ndarray:
        """Evaluate at evenly spaced angles, which has less rounding error than the standard points 0, ±1, ±2, ±½."""
        angles, powers = np.pi * np.arange(point_count)[:, None] / point_count, np.arange(term_count)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    inputs = np.zeros((tile_count * point_count, tile_count * tile_size + 2))
    for index in range(tile_count):
        row, column = index * point_count, index * tile_size
        inputs[row : row + point_count, column : column + point_count] = np.linalg.inv(evaluate_basis(point_count)).T
    kernel = np.tile(evaluate_basis(3), (tile_count, 1))
    outputs = np.kron(np.eye(tile_count), evaluate_basis(tile_size).T)[:output_count]
    return tuple(matrix.astype(np.float32) for matrix in (inputs[:, margin : margin + size], kernel, outputs))


class BlockLayer(keras.layers.Layer):
    def __init__(self, block: Block, shape: tuple[int, ...], name: str, dtype: str, initializer: Initializer) -> None:
        super().__init__(name=name, dtype=dtype)
        self.block = block
        if block.kernel:
            height, width, channels = shape
            kernel_shape: tuple[int, ...] = (block.kernel, block.kernel, channels, block.width)
            self.output_size: tuple[int, ...] = (*map(block.compute_output_size, (height, width)), block.width)
        else:
            kernel_shape = (math.prod(shape), block.width)
            self.output_size = (block.width,)
        self.convolution_algorithm = _select_convolution_algorithm(block, shape, dtype)
        self.kernel = self.add_weight(shape=kernel_shape, initializer=initializer, name="kernel")
        if block.norm:
            self.batch_norm_variables = [
                self.add_weight(shape=(block.width,), initializer=fill, name=key, trainable=trainable, autocast=False)
                for key, fill, trainable in [
                    ("gamma", "ones", True),
                    ("beta", "zeros", True),
                    ("moving_mean", "zeros", False),
                    ("moving_variance", "zeros", False),  # starting from 1, it would take 50 steps to converge
                ]
            ]
        else:
            self.bias = self.add_weight(shape=(block.width,), initializer="zeros", name="bias")
        if block.dropout:
            self.seed_generator = keras.random.SeedGenerator()
        self.built = True

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Return the input of the ReLU. Pooling precedes the bias, which is equivalent and touches fewer units."""
        block, kernel = self.block, keras.ops.convert_to_tensor(self.kernel)
        if self.convolution_algorithm:
            if self.convolution_algorithm == "fourier":
                maps = convolve_fourier(maps, kernel, block.padding)
            else:
                tile_size = get_training_tile_size(block.dropout) if training else INFERENCE_TILE_SIZE
                maps = convolve_winograd(maps, kernel, block.padding, tile_size)
            if block.pool:  # fold the batch into the channels of a single image
                maps = _apply_max_pool(tf.reshape(maps, (1, *maps.shape[:2], -1)))
                maps = tf.reshape(maps, (*self.output_size[:2], -1, block.width))
        elif block.kernel:
            maps = tf.nn.conv2d(maps, kernel, block.stride, block.padding.upper())
            maps = _apply_max_pool(maps) if block.pool else maps
        else:
            maps = tf.matmul(tf.reshape(maps, (-1, kernel.shape[0])), kernel)
        if block.norm:
            return apply_batch_norm(maps, self.batch_norm_variables, training)
        return tf.nn.bias_add(maps, keras.ops.convert_to_tensor(self.bias))

    def to_standard_layers(self) -> list[keras.layers.Layer]:
        """Return equivalent built-in Keras layers, whose weights are in the same order."""
        block, layers = self.block, keras.layers
        if block.kernel:
            stack = [layers.Conv2D(block.width, block.kernel, block.stride, block.padding, use_bias=not block.norm)]
        else:
            stack = [layers.Flatten(), layers.Dense(block.width, use_bias=not block.norm)]
        if block.pool:
            stack.append(layers.MaxPooling2D(padding="same"))
        if block.norm:
            stack.append(layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=BATCH_NORM_EPSILON))
        return stack


def _select_convolution_algorithm(block: Block, shape: tuple[int, ...], dtype: str) -> str | None:
    """Return "winograd", "fourier", or None for TensorFlow's direct convolution."""
    if (block.kernel, block.stride) != (3, 1) or GPUS or min(shape[:2]) < 4:
        return None
    height, width, channels = shape
    if dtype == "float32":  # larger maps exceed the CPU cache; with fewer channels the transforms cost too much
        return "winograd" if max(height, width) <= 16 and channels >= 16 else None
    # The transform's cost is quadratic in the area. In emulated bfloat16, its error is 4 times the direct form's.
    return "fourier" if has_native_cpu_bfloat16() and height * width <= 100 and channels >= 32 else None


def _initialize_whitening_kernel(shape: tuple[int, ...], dtype: str | None = None) -> np.ndarray:
    """Return random first-layer kernels that respond as strongly to edges and color as to brightness."""
    size, _, channels, width = shape
    axis_covariance = _PIXEL_CORRELATION ** np.abs(np.subtract.outer(range(size), range(size)))
    color_covariance = np.where(np.eye(channels), 1, _PIXEL_CORRELATION)
    eigenvalues, eigenvectors = np.linalg.eigh(np.kron(np.kron(axis_covariance, axis_covariance), color_covariance))
    initial = np.reshape(keras.initializers.GlorotUniform()(shape).numpy(), (-1, width))
    whitened = eigenvectors / np.sqrt(eigenvalues + 0.01) @ eigenvectors.T @ initial
    return np.reshape(whitened * 2 * np.linalg.norm(initial) / np.linalg.norm(whitened), shape).astype(np.float32)


def _apply_max_pool(maps: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(maps, 2, 2, "SAME")


class CNN(keras.Model):
    """Maps pixels in 0..255 to logits. `training` enables dropout and batch statistics."""

    def __init__(
        self, architecture: BuiltInArchitecture, shape: Shape, num_classes: int, dtype: str = "float32"
    ) -> None:
        super().__init__(name="cnn", dtype=dtype)
        self.image_shape = shape
        self.blocks = []
        input_shape: tuple[int, ...] = shape
        for number, block in enumerate(architecture.blocks, 1):
            uses_whitening = number == 1 and block.kernel and block.norm
            initializer: Initializer = _initialize_whitening_kernel if uses_whitening else "glorot_uniform"
            self.blocks.append(BlockLayer(block, input_shape, f"block{number}", dtype, initializer))
            input_shape = self.blocks[-1].output_size
        initializer = "zeros" if architecture.starts_from_zeros else "glorot_uniform"
        self.head = BlockLayer(Block(num_classes), input_shape, "head", dtype, initializer)
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        maps = keras.ops.cast(images, self.compute_dtype) * (1 / 255)
        batch_is_third = False
        for layer in (*self.blocks, self.head):
            if bool(layer.convolution_algorithm) != batch_is_third:
                maps = keras.ops.transpose(maps, (2, 0, 1, 3) if batch_is_third else (1, 2, 0, 3))
                batch_is_third = not batch_is_third
            maps = layer(maps, training=training)
            if training and layer.block.dropout:
                maps = apply_relu_dropout(maps, layer.block.dropout, layer.seed_generator)
            elif layer is not self.head:
                maps = keras.ops.relu(maps)
        return maps

    def get_named_variables(self) -> dict[str, keras.Variable]:
        """Return the variables under their checkpoint names."""
        layers = (*self.blocks, self.head)
        return {f"{layer.name}/{variable.name}": variable for layer in layers for variable in layer.variables}

    def to_standard_model(self) -> keras.Model:
        """Return an equivalent model of built-in Keras layers, with the current weights."""
        layers = [keras.Input(self.image_shape), keras.layers.Rescaling(1 / 255)]
        for layer in self.blocks:
            layers += [*layer.to_standard_layers(), keras.layers.ReLU(), keras.layers.Dropout(layer.block.dropout)]
        model = keras.Sequential(layers + self.head.to_standard_layers())
        model.set_weights(self.get_weights())
        return model
