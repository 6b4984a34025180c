"""Run the examples of docs/manager.md verbatim."""

import os
import re
import signal
import subprocess
import sys

import pytest
from support import ENVIRONMENT, ROOT

from ensemble import CheckpointManager

# Each run is a fork after the imports, which take most of the time. The killed run dies just after its third save.
DRIVER = """
import importlib, os, signal, sys, ensemble
example, modules = sys.argv[1], sys.argv[2:]
for module in modules:
    importlib.import_module(module)
save, saved_steps = ensemble.CheckpointManager.save, []

def save_and_kill(manager, step, *arguments, **options):
    if mode == "killed" and len(saved_steps) == 2:
        manager.wait()
    save(manager, step, *arguments, **options)
    saved_steps.append(step)
    if mode == "killed" and len(saved_steps) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

ensemble.CheckpointManager.save = save_and_kill
for mode, directory in [("uninterrupted", "expected"), ("killed", "actual"), ("resumed", "actual")]:
    os.makedirs(directory, exist_ok=True)
    if not os.fork():
        os.chdir(directory)
        exec(example, {})
        print("saves", len(saved_steps))
        os._exit(0)
    print("exit", os.waitstatus_to_exitcode(os.wait()[1]))
"""


def find_example(text):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/manager.md").read_text(), re.DOTALL)
    return next(example for example in examples if text in example)


def test_examples_run_and_second_run_trains_nothing(working_directory, capsys):
    for _ in range(2):
        exec(find_example('"my-checkpoints"'), {})
        assert capsys.readouterr().out == "[800, 900, 1000]\n"
    for expected_output in ("Epoch 5/5", "nothing is trained"):
        exec(find_example("CheckpointCallback("), {})
        assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize(
    ("directory", "modules"),
    [("my-checkpoints", []), ("torch-checkpoints", ["torch._dynamo"]), ("jax-checkpoints", ["optax"])],
)
def test_killed_example_resumes_bit_identically(tmp_path, directory, modules):
    command = [sys.executable, "-c", DRIVER, find_example(f'"{directory}"'), *modules]
    environment = os.environ | ENVIRONMENT | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert re.findall(r"exit (\S+)", result.stdout) == ["0", str(-signal.SIGKILL), "0"], result.stderr
    total_saves, resumed_saves = map(int, re.findall(r"saves (\d+)", result.stdout))
    assert total_saves - resumed_saves in (2, 3)
    expected, actual = (CheckpointManager(tmp_path / name / directory).restore() for name in ("expected", "actual"))
    assert (actual.step, actual.metrics) == (expected.step, expected.metrics)
    assert expected.tensors and actual.tensors.keys() == expected.tensors.keys()
    for name, array in expected.tensors.items():
        assert actual.tensors[name].tobytes() == array.tobytes(), name
