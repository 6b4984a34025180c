"""Each backbone on one core: start-up time, time per image, and the fraction spent in matrix products.

python benchmarks/backbones.py
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ensemble.engines.features import Backbone
from ensemble.engines.tensorflow import backbones
from ensemble.engines.tensorflow.backend import set_intra_op_threads, tf
from ensemble.models.backbones.weights import fetch_weights
from ensemble.models.specs import POOLED, PretrainedArchitecture
from ensemble.system import get_cpu_name, has_cpu_bfloat16

SIDES = {"mobilenet": 168, "dinov2": 168, "convnext": 160}
IMAGES = np.random.default_rng(0).integers(0, 256, (32, 168, 168, 3), np.uint8)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def profile_operations(function: Callable[[], object]) -> dict[str, float]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3, python_tracer_level=0)
    with tempfile.TemporaryDirectory() as directory:
        with tf.profiler.experimental.Profile(directory, options):
            function()
        trace = XSpace.FromString(next(Path(directory).rglob("*.xplane.pb")).read_bytes())
    times: Counter[str] = Counter()
    for plane in trace.planes:
        for event in (event for line in plane.lines for event in line.events):
            name, _, kind = plane.event_metadata[event.metadata_id].name.partition(":")
            if name != "EagerLocalExecute" and kind.isidentifier():
                times[kind] += event.duration_ps
    return {kind: duration / times.total() for kind, duration in times.most_common()}


def report_backbone(name: str, precision: str) -> None:
    architecture = PretrainedArchitecture(name, (SIDES[name], SIDES[name]), 0, 0, dropout=0.0)
    backbone = Backbone(architecture, IMAGES.shape[1:], fetch_weights(name))
    build = partial(backbones.TensorFlowFeatureExtractor, backbone, [POOLED], precision)
    start_time = time.process_time()
    (compiled := build())(IMAGES[:1])
    startup_seconds = time.process_time() - start_time
    seconds_per_image = min(measure_cpu_seconds(partial(compiled, IMAGES)) for _ in range(3)) / len(IMAGES)
    with patch.object(
        backbones, "use_single_threaded_executor", nullcontext
    ):  # only the usual executor can be profiled
        (profiled := build())(IMAGES[:1])
        fractions = profile_operations(partial(profiled, IMAGES))
    matmul_fraction = sum(
        fraction for kind, fraction in fractions.items() if "MatMul" in kind or kind.endswith("Conv2D")
    )
    print(
        f"{name:9} {precision:9} start-up {startup_seconds:.1f} s  "
        f"{seconds_per_image * 1000:.1f} ms per image  products {matmul_fraction:.0%}"
    )
    print(
        "    " + ", ".join(f"{kind} {fraction:.0%}" for kind, fraction in fractions.items() if fraction >= 0.01),
        flush=True,
    )


if __name__ == "__main__":
    tf.config.threading.set_inter_op_parallelism_threads(1)
    set_intra_op_threads(1)
    print(get_cpu_name())
    for name in SIDES:
        for precision in ("float32", "bfloat16")[: 1 + has_cpu_bfloat16()]:
            report_backbone(name, precision)
