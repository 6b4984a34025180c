"""Kill checkpoint writers at random times, resume them, and check that no checkpoint is lost.

    python benchmarks/soak.py [--kills 1000] [--seed 0] [--workers 2] [--error-rate 0.02] [--port PORT] [KIND...]

Each KIND is the manager or the trainer, on a disk or in a bucket. The bucket is served by moto, which fails random
requests, or by the S3 server on loopback PORT. Saves are frequent and few are kept, so that many kills interrupt a save
or pruning. After each kill, every file is verified and no durable step may be missing. The manager's nested state and
the trainer's final tensors must equal those of an uninterrupted run.
"""

import argparse
import hashlib
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from loopback_bucket import serve_loopback_bucket

import ensemble
from ensemble.checkpoint import lease, object_store, remote_storage
from ensemble.runs.root import list_run_names
from ensemble.runs.run import Run

KILL_FRACTIONS = {"manager": 0.67, "manager-bucket": 0.25, "trainer": 0.06, "trainer-bucket": 0.02}  # of the kills
MEMBERS, STEPS, BRANCH_STEP = 2, 60, 6
TRAINER_MODULES = [
    "ensemble.engines.tensorflow.engine",
    "ensemble.api.train",
    "ensemble.training.train",
    "ensemble.reporting.tensorboard.listener",
]
PROCESSES = multiprocessing.get_context("forkserver")  # which imports once, and so saves seconds a kill
lease.LEASE_TIMEOUT_SECONDS = remote_storage.DELETION_DELAY_SECONDS = 0  # the last holder is known to be dead
lease.LEASE_RENEWAL_SECONDS, object_store.FIRST_RETRY_DELAY_SECONDS = 0.5, 0.005
logging.getLogger("ensemble").disabled = True


def run_and_kill(seconds: float | None, function: Callable[..., None], *arguments: Any) -> bool:
    """Kill the process `seconds` after its start signal, so that kills do not fall mostly in start-up."""
    receiver, start_pipe = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=function, args=(start_pipe, *arguments))
    process.start()
    while not receiver.poll(0.1) and process.is_alive():
        pass
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"it failed with {process.exitcode}"
    return process.exitcode == -9


def create_state() -> dict[str, Any]:
    return {
        "model": {"layers": [np.zeros(20_000, np.int64), np.zeros((4, 3), np.float32)]},
        "optimizer": {0: {"count": 0, "betas": (0.9, 0.999), "schedule": None}},
        "generator": np.random.default_rng(0).bit_generator.state,
        "cursor": ("", b""),
    }


def advance_state(state: dict[str, Any]) -> None:
    """Derive every changing leaf from the previous state, so that a wrong restore affects all later steps."""
    generator, (weights, biases) = np.random.default_rng(), state["model"]["layers"]
    generator.bit_generator.state = state["generator"]
    weights += np.arange(weights.size)
    biases += generator.standard_normal(biases.shape, np.float32)
    state["optimizer"][0]["count"] += 1
    state["cursor"] = (state["cursor"][0][-7:] + str(generator.integers(10)), generator.bytes(5))
    state["generator"] = generator.bit_generator.state


def describe_state(node: Any) -> Any:
    """Return a value that is equal only for states with the same structure, types and bits."""
    if isinstance(node, np.ndarray):
        return node.dtype.str, node.shape, hashlib.sha256(node.tobytes()).digest()
    if isinstance(node, dict):
        return {key: describe_state(value) for key, value in node.items()}
    return type(node), list(map(describe_state, node)) if isinstance(node, list | tuple) else node


def compute_loss(step: int) -> float:
    return random.Random(step).random()


def run_manager(start_pipe: Any, directory: str, durable_step: Any, warmup_save_count: int) -> None:
    with ensemble.CheckpointManager(directory, keep=2, best="loss") as manager:
        restored = manager.restore()
        first, state = (restored.step, restored.state) if restored else (0, create_state())
        for step in itertools.count(first + 1):
            if step - first - 1 == warmup_save_count:
                start_pipe.send(True)
            advance_state(state)
            manager.save(step, state, {"loss": compute_loss(step)})
            if step % 3 == 0:
                manager.wait()
                durable_step.value = step


def run_manager_soak(root: str, kills: int, generator: random.Random, temporary_directory: Path) -> Counter[str]:
    counts, max_delay = Counter[str](), 0.2 if "://" in root else 0.02
    reference_state = create_state()
    expected_states = [describe_state(reference_state)]  # by step
    for kill in range(kills):
        if kill % 25 == 0:
            directory, durable_step = f"{root}/directory-{kill}", PROCESSES.Value("q", 0, lock=False)
            latest_step = 0
        delay, warmup_save_count = generator.uniform(0, max_delay), generator.randrange(4)
        counts["kills"] += run_and_kill(delay, run_manager, directory, durable_step, warmup_save_count)
        manager = ensemble.CheckpointManager(directory)
        with manager._store.lock():  # one listing of the bucket for all reads
            states = {step: manager.restore(step).state for step in manager.steps()}
        previous_step, latest_step = latest_step, max(states, default=0)
        assert latest_step >= max(previous_step, durable_step.value), (list(states), previous_step, durable_step.value)
        while len(expected_states) <= latest_step:
            advance_state(reference_state)
            expected_states.append(describe_state(reference_state))
        for step, state in states.items():
            assert describe_state(state) == expected_states[step], f"step {step} of {directory} has a wrong state"
        if durable_step.value:
            best_loss = min(map(compute_loss, range(1, durable_step.value + 1)))
            assert min(map(compute_loss, states)) <= best_loss, f"the best step of {directory} is missing"
        counts["steps"] += latest_step - previous_step
        counts["verified checkpoints"] += len(states)
        is_interrupted = len(states) > 3 or any(Path(directory).glob(".*.partial"))
        counts["kills that left a partial or unpruned file"] += is_interrupted
    return counts


def run_trainer(start_pipe: Any, file: str, options: dict[str, Any]) -> None:
    def on_event(name: str, arguments: tuple[Any, ...]) -> None:
        if (
            name == "open"
            and file in str(arguments[0])
            and str(arguments[0]).endswith(".partial")
            and not start_pipe.closed
        ):
            start_pipe.send(True)
            start_pipe.close()

    sys.addaudithook(on_event)
    ensemble.train(**options, quiet=True)


def run_trainer_soak(root: str, kills: int, generator: random.Random, temporary_directory: Path) -> Counter[str]:
    from ensemble.data import load_dataset

    counts, digits = Counter[str](), load_dataset("mnist").train
    np.savez(temporary_directory / "data.npz", x=digits.images[:300, ::4, ::4], y=digits.labels[:300])
    directories = {"checkpoints": root, "logs": temporary_directory / "logs"}
    train_options = {
        "data": temporary_directory / "data.npz",
        "model": "mlp",
        "dropout": 0.2,
        "members": MEMBERS,
        "steps": STEPS,
    }
    train_options |= {"batch_size": 8, "save_every": 2, "threads": 1, **directories}
    run_and_kill(None, run_trainer, "", train_options | {"keep": 0, "run": "whole"})
    while counts["kills"] < kills:
        name, positions = f"attempt-{counts['runs']}", [0] * MEMBERS
        branching = {"run": "whole", "restore_step": BRANCH_STEP, "as_": name, **directories}
        first = branching if counts["runs"] % 2 else train_options | {"run": name}
        while True:
            options = {"run": name, "resume": True, **directories} if name in list_run_names(Path(root)) else first
            file, max_delay = ("run.json", 0.1) if generator.random() < 0.25 else (f"{name}/member-", 0.3)
            delay = generator.uniform(0, max_delay * (4 if "://" in root else 1)) if counts["kills"] < kills else None
            if not run_and_kill(delay, run_trainer, file, options | {"keep": 2, "workers": generator.randint(1, 2)}):
                break
            counts["kills"] += 1
            if name not in list_run_names(Path(root)):
                counts["kills while the run or branch was being made"] += 1
                continue
            run = Run(Path(root, name))
            assert not (errors := [error for _, error in run.verify() if error]), errors
            before, positions = positions, run.read_catalog().get_latest_steps(MEMBERS)
            assert all(now >= then for now, then in zip(positions, before, strict=True)), (before, positions)
        for member in range(MEMBERS):
            resumed, uninterrupted = (
                Run(Path(root, run_name)).read_checkpoint(member, STEPS).tensors for run_name in (name, "whole")
            )
            assert resumed.keys() == uninterrupted.keys() and all(
                resumed[key].tobytes() == uninterrupted[key].tobytes() for key in resumed
            )
            counts["final tensors equal"] += len(resumed)
        counts["runs"] += 1
    return counts


def run_worker(kind: str, kills: int, seed: str, port: int | None, error_rate: float) -> Counter[str]:
    is_trainer, in_bucket, server_counts = kind.startswith("trainer"), kind.endswith("bucket"), Counter[str]()
    imports = ["ensemble.checkpoint.manager", "numpy.random", *TRAINER_MODULES * is_trainer]
    imports += [*["preload_s3"] * in_bucket, "__main__"]
    PROCESSES.set_forkserver_preload(imports)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        with serve_loopback_bucket(port, error_rate, server_counts) if in_bucket else nullcontext(directory) as root:
            soak = run_trainer_soak if is_trainer else run_manager_soak
            counts = soak(f"{root}/checkpoints", kills, random.Random(seed), Path(directory))
    counts.update(server_counts)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=list(KILL_FRACTIONS))
    parser.add_argument("--kills", type=int, default=1000, help="of the selected kinds together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2, help="processes per manager kind; all kinds run in parallel")
    parser.add_argument("--error-rate", type=float, default=0.02, help="the fraction of requests that moto fails")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    fractions = {kind: KILL_FRACTIONS[kind] for kind in arguments.kinds or KILL_FRACTIONS}
    workers = [kind for kind in fractions for _ in range(arguments.workers if "manager" in kind else 1)]
    weights = list(itertools.accumulate((fractions[kind] / workers.count(kind) for kind in workers), initial=0))
    boundaries = [round(arguments.kills * weight / weights[-1]) for weight in weights]
    with ProcessPoolExecutor(len(workers), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {kind: [] for kind in fractions}
        for kind, (start, end) in zip(workers, itertools.pairwise(boundaries), strict=True):
            options = f"{arguments.seed}-{start}", arguments.port, arguments.error_rate
            futures[kind].append(pool.submit(run_worker, kind, end - start, *options))
        for kind, kind_futures in futures.items():
            counts = sum((future.result() for future in kind_futures), Counter[str]())
            summary = ", ".join(f"{name}: {count}" for name, count in counts.items())
            print(f"{kind}: nothing was lost. {summary}", flush=True)


if __name__ == "__main__":
    main()
