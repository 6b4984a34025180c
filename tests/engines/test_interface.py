import subprocess
import sys


def test_training_loop_and_backbone_definitions_import_without_tensorflow():
    modules = "ensemble.training.train, ensemble.training.executors.hosts, ensemble.models.backbones.forward"
    script = f"import sys, {modules}; print(sorted({{'tensorflow', 'keras'}} & sys.modules.keys()))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "[]"
