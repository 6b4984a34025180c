"""Run the examples in the README and the manual unmodified."""

import re
from pathlib import Path

from PIL import Image
from support import ROOT, load_mnist, train

import ensemble


def read_python_example(document):
    return re.search(r"```python\n(.*?)```", (ROOT / document).read_text(), re.DOTALL)[1]


def test_readme_example_trains_predicts_and_exports(working_directory, capsys):
    Image.fromarray(load_mnist().test.images[0, ..., 0]).save("digit.png")
    exec(read_python_example("README.md"), {})
    accuracy, labels = capsys.readouterr().out.splitlines()[-2:]
    assert float(accuracy) > 0.9 and labels == "['7']" and Path("digits.keras").exists()


def test_format_example_reads_a_checkpoint_with_safetensors(working_directory, digits_path):
    train(data=digits_path, model="softmax", members=1, steps=500)
    exec(read_python_example("docs/format.md"), names := {})
    assert names["tensors"]["model/head/kernel"].shape == (784, 10) and names["metadata"]["step"] == "500"


def test_user_model_example_trains(working_directory, digits_path):
    Path("mine.py").write_text(read_python_example("docs/models.md"))
    assert train(data=digits_path, model="mine.py:build", members=1, steps=60).result.accuracy > 0.6


def test_scikit_learn_example_cross_validates(working_directory):
    exec(read_python_example("docs/python.md"), names := {})
    assert names["scores"].min() > 0.85


def test_every_public_name_and_attribute_is_in_the_manual(finished_run):
    loaded = ensemble.load()
    classifier = ensemble.Classifier(model="softmax", members=1, steps=1).fit(
        load_mnist().test.images[:50], [0, 1] * 25
    )
    instances = (loaded, loaded.predict(load_mnist().test.images[:1]), loaded.evaluate(report=False), classifier)
    names = {name for instance in (ensemble, *instances) for name in dir(instance) if name[0] != "_"}
    documented = re.findall(r"`(?:ensemble\.)?(\w+)", (ROOT / "docs/python.md").read_text())
    assert names - set(classifier.get_params()) - set(documented) == set()
