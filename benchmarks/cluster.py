"""The default run on one-core Dask workers against local threads, and the driver's CPU time per segment.

python benchmarks/cluster.py
"""

import pickle
import sys
import tempfile
from pathlib import Path

import distributed
from commands import measure_command, run_cli

from ensemble.runs.run import Run
from ensemble.system import count_usable_cores

# Runs the CLI and records the driver's CPU time at each save.
DRIVER = """
import atexit, time
from ensemble.cli import main
from ensemble.runs.run import Run
save, marks = Run.save, []
Run.save = lambda *arguments: (marks.append(time.process_time()), save(*arguments))[1]
atexit.register(lambda: print((marks[-1] - marks[0]) / (len(marks) - 1), len(marks)))
main()
"""


def main() -> None:
    cores = count_usable_cores()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        local = run_cli(directory, "train", "--run", "local", "--threads", 1)
        with distributed.LocalCluster(
            n_workers=cores, threads_per_worker=1, host="127.0.0.1", processes=True, dashboard_address=None
        ) as cluster:
            flags = ["--run", "cluster", "--cluster", cluster.scheduler_address]
            remote = measure_command([sys.executable, "-c", DRIVER, "train", *flags], directory)
        runs = [Run(directory / "checkpoints" / name) for name in ("local", "cluster")]
        final_checkpoints = [
            [run.read_checkpoint(member, run.config.get_total_steps(member)) for member in range(5)] for run in runs
        ]
    is_identical = all(
        tensor.tobytes() == second.tensors[name].tobytes()
        for first, second in zip(*final_checkpoints, strict=True)
        for name, tensor in first.tensors.items()
    )
    driver_seconds, segments = map(float, remote.output.split()[-2:])
    print(f"{cores} local threads: {local.seconds:.1f} s; {cores} one-core workers: {remote.seconds:.1f} s")
    print(f"speed: {local.seconds / remote.seconds:.0%}; bit-identical: {is_identical}")
    print(f"a segment: {2 * len(pickle.dumps(final_checkpoints[0][0])) / 1e6:.1f} MB there and back")
    print(
        f"a segment: {driver_seconds:.2f} s of the driver, about {local.seconds * cores / segments:.1f} s of a worker"
    )


if __name__ == "__main__":
    main()
