"""What a save costs: beside the peers, among many checkpoints, with many classes, and in a bucket.

    python benchmarks/saving.py [orbax] [peers] [many] [classes] [bucket] [promises]

`orbax`, `peers` and `promises` need Orbax, from benchmarks/requirements.txt. `orbax` needs no TensorFlow.
"""

import argparse
import logging
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from commands import run_cli
from loopback_bucket import serve_loopback_bucket

import ensemble

State = dict[str, Any]  # possibly nested, with an array at "w0"


@dataclass(frozen=True)
class Saver:
    save: Callable[[int], object]
    wait: Callable[[], object]
    restore: Callable[[int], Any]  # gives the first array
    syncs: bool


def create_ensemble_saver(directory: Path, state: State) -> Saver:
    manager = ensemble.CheckpointManager(directory, keep=100)
    return Saver(lambda step: manager.save(step, state), manager.wait, lambda n: manager.restore(n).state["w0"], True)


def create_ensemble_jax_saver(directory: Path, state: State) -> Saver:
    import jax

    return create_ensemble_saver(directory, jax.device_put(state))


def create_orbax_saver(directory: Path, state: State, on_device: bool = False, **handler_options: bool) -> Saver:
    import jax
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)  # without OCDBT, Orbax warns at every save
    tree = jax.device_put(state) if on_device else state
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=True)
    handler = ocp.PyTreeCheckpointHandler(**handler_options)
    manager = ocp.CheckpointManager(directory, options=options, item_handlers=handler)
    restore_args = ocp.args.PyTreeRestore(tree, restore_args=ocp.checkpoint_utils.construct_restore_args(tree))
    return Saver(
        lambda step: manager.save(step, args=ocp.args.PyTreeSave(tree)),
        manager.wait_until_finished,
        lambda step: manager.restore(step, args=restore_args)["w0"],
        True,
    )


def create_tensorflow_saver(directory: Path, state: State) -> Saver:
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in state.items()})
    manager = tf.train.CheckpointManager(checkpoint, str(directory), None)
    return Saver(
        manager.save, tuple, lambda step: checkpoint.restore(f"{directory}/ckpt-{step}") and checkpoint.w0, False
    )


def create_keras_saver(directory: Path, state: State) -> Saver:
    import keras

    model = keras.Model()
    for name, array in state.items():
        model.add_weight(array.shape, "zeros", name=name).assign(array)
    model.built = True
    directory.mkdir()
    return Saver(
        lambda step: model.save_weights(directory / f"{step}.weights.h5"),
        tuple,
        lambda step: model.load_weights(directory / f"{step}.weights.h5") or model.weights[0],
        False,
    )


def create_state(megabytes: int, arrays: int = 50) -> State:
    random = np.random.default_rng(0)
    return {f"w{index}": random.standard_normal(megabytes * 250_000 // arrays, np.float32) for index in range(arrays)}


def create_nested_state(layer_count: int = 2500) -> State:
    """Return four leaves of 1 KB per layer."""
    leaves = np.random.default_rng(0).standard_normal((layer_count, 4, 256), np.float32)
    layers = [{"kernel": a.copy(), "bias": b.copy(), "moments": [c.copy(), d.copy()]} for a, b, c, d in leaves]
    return {"w0": layers[0].pop("kernel"), "layers": layers}


def time_save_and_restore(saver: Saver, step: int, state: State, warm_bytes: int) -> tuple[float, float, float]:
    """Return the stall, the time until the save is durable, and the restore time, in ms.

    Filling and freeing `warm_bytes` beforehand excludes the time that a hypervisor takes to supply unused memory.
    """
    os.sync()  # so that none pays for what another left unsynced
    np.ones(warm_bytes, np.uint8)
    start = time.perf_counter()
    saver.save(step)
    stall = time.perf_counter() - start
    saver.wait()
    durable = time.perf_counter() - start
    np.ones(warm_bytes, np.uint8)
    start = time.perf_counter()
    result = saver.restore(step)
    restore = time.perf_counter() - start
    assert np.array_equal(np.asarray(result), state["w0"])
    return 1000 * stall, 1000 * durable, 1000 * restore


def compare_savers(
    directory: Path,
    title: str,
    state: State,
    factories: dict[str, Any],
    round_count: int,
    save_count: int,
    warm_bytes: int = 0,
) -> None:
    """Print median times in ms. Each round has new savers, so that the first stall is a median too.

    The order rotates, because a virtual machine is slow to supply memory that no process has used recently.
    """
    times: dict[str, list[Any]] = {name: [] for name in factories}
    names, syncs = list(factories), {}
    for round_index in range(round_count):
        for name in np.roll(names, -round_index):
            saver = factories[name](directory / f"{name} {round_index}", state)
            times[name].append([time_save_and_restore(saver, step, state, warm_bytes) for step in range(save_count)])
            syncs[name] = saver.syncs
            del saver
            shutil.rmtree(directory / f"{name} {round_index}")
    for name in names:
        first_stalls = np.array(times[name])[:, 0, 0]
        stall, durable, restore = np.median(np.array(times[name])[:, 1:], axis=(0, 1))
        print(
            f"{title:13}  {name:29}  first stall {np.median(first_stalls):7.1f} (max {first_stalls.max():7.1f})  "
            f"stall {stall:7.1f}  {'durable' if syncs[name] else 'no sync'} {durable:7.1f}  restore {restore:7.1f} ms",
            flush=True,
        )


def benchmark_orbax(directory: Path) -> None:
    """Compare with Orbax's defaults and its faster settings. Both libraries copy NumPy arrays before `save` returns."""
    factories = {
        "ensemble": create_ensemble_saver,
        "Orbax": create_orbax_saver,
        "Orbax, uncompressed": partial(create_orbax_saver, use_compression=False),
        "Orbax, uncompressed, no OCDBT": partial(create_orbax_saver, use_compression=False, use_ocdbt=False),
    }
    compare_savers(directory, "5 MB", create_state(5), factories, round_count=5, save_count=4)
    compare_savers(directory, "500 MB", create_state(500), factories, round_count=3, save_count=2)
    del factories["Orbax"]
    compare_savers(directory, "500 MB, warm", create_state(500), factories, 3, 2, warm_bytes=1 << 30)
    del factories["Orbax, uncompressed, no OCDBT"]  # with one file per leaf, it is slower
    compare_savers(directory, "10,000 leaves", create_nested_state(), factories, round_count=1, save_count=2)


def benchmark_peers(directory: Path) -> None:
    factories = {
        "ensemble": create_ensemble_saver,
        "TensorFlow": create_tensorflow_saver,
        "Keras": create_keras_saver,
        "ensemble, JAX arrays": create_ensemble_jax_saver,
        "Orbax, JAX arrays": partial(create_orbax_saver, on_device=True, use_compression=False),
    }
    compare_savers(directory, "5 MB", create_state(5), factories, round_count=3, save_count=6)
    compare_savers(directory, "500 MB", create_state(500), factories, round_count=3, save_count=2)


def check_corruption_detection(directory: Path) -> None:
    """Print how each saver handles a flipped bit and a truncated file in its newest checkpoint."""
    state = create_state(5)
    for corruption in ("a flipped bit", "a truncated file"):
        for create_saver in (create_ensemble_saver, create_orbax_saver, create_tensorflow_saver, create_keras_saver):
            saver_directory = directory / f"{create_saver.__name__}, {corruption}"
            saver = create_saver(saver_directory, state)
            saver.save(1), saver.wait()
            before = set(saver_directory.rglob("*"))
            saver.save(2), saver.wait()
            path = max(set(saver_directory.rglob("*")) - before, key=lambda path: path.stat().st_size * path.is_file())
            content = bytearray(path.read_bytes())
            content[len(content) // 2 + 1] ^= 1
            path.write_bytes(content if corruption == "a flipped bit" else content[: len(content) // 2])
            try:
                saver.restore(2)
                outcome = "restored with no error"
            except Exception as error:
                outcome = f"refused ({type(error).__name__})"
            print(f"{corruption}, {create_saver.__name__}: {outcome}")


def benchmark_many_checkpoints(directory: Path) -> None:
    from ensemble.runs.run import Run

    timestamps, save = [], Run.save

    def save_and_record_time(*arguments: Any) -> None:
        save(*arguments)
        timestamps.append((time.perf_counter(), time.process_time()))

    Run.save = save_and_record_time
    images = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)
    options = {"model": "softmax", "members": 1, "steps": 10_200, "save_every": 1, "keep": 0, "quiet": True}
    ensemble.train((images, np.arange(200) % 2), **options, checkpoints=directory / "many", logs=directory / "logs")
    Run.save = save
    for start in (10, 1000, 10_000):
        wall, cpu = 1000 * np.median(np.diff(timestamps[start : start + 200], axis=0), axis=0)
        print(f"a step and its save at {start:,} checkpoints: {wall:.2f} ms, of the processor {cpu:.2f} ms")
    print(f"the first 1,261: {timestamps[1260][0] - timestamps[0][0]:.1f} s")


def benchmark_many_classes(directory: Path) -> None:
    images = np.random.default_rng(0).integers(0, 256, (50_000, 8, 8), np.uint8)
    options = {"model": "softmax", "members": 1, "steps": 40, "save_every": 10, "quiet": True}
    ensemble.train(
        (images, np.arange(50_000) % 1000), **options, checkpoints=directory / "wide", logs=directory / "logs"
    )
    for pattern in ("*/member-0/*", "*/validation-*"):
        sizes = [f"{path.stat().st_size / 1e6:.1f} MB" for path in (directory / "wide").glob(pattern)]
        print(f"1,000 classes, {pattern}:", *sizes)


def benchmark_bucket(directory: Path, rounds: int = 1) -> None:
    """The default run. The server shares the machine's cores, which a real one would not."""
    with serve_loopback_bucket() as address:
        seconds: dict[str, list[tuple[float, float]]] = {"disk": [], "bucket": []}
        for _ in range(rounds):
            for name, root in (("disk", "checkpoints"), ("bucket", address)):
                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                wall = run_cli(directory, "train", "--checkpoints", root).seconds
                seconds[name].append((wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    for index, kind in enumerate(("on the clock", "of the processor")):
        disk, mirrored = (statistics.median(timing[index] for timing in seconds[name]) for name in seconds)
        print(f"train, {kind}: disk {disk:.1f} s, bucket {mirrored:.1f} s, {mirrored / disk - 1:+.1%}")


def main() -> None:
    benchmarks = {
        "orbax": benchmark_orbax, "peers": benchmark_peers, "many": benchmark_many_checkpoints,
        "classes": benchmark_many_classes, "bucket": benchmark_bucket, "promises": check_corruption_detection,
    }  # fmt: skip
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(benchmarks))
    for name in parser.parse_args().names or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
