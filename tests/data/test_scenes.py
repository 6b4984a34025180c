import numpy as np
from PIL import Image

from ensemble.data import load_dataset
from ensemble.options import DataOptions

CLASS_COUNT, CLASS_SIZE = 12, 15


def create_photographs(images_per_scene):
    """Return images, labels and scene indices in random order. Views of a scene share only its coarse layout."""
    rng = np.random.default_rng(0)
    count = CLASS_COUNT * CLASS_SIZE
    scenes = rng.permutation(count) // images_per_scene
    layouts = rng.uniform(40, 215, (count, 3, 3, 3))[scenes] + rng.normal(0, 6, (count, 3, 3, 3))
    images = np.stack([Image.fromarray(layout.astype(np.uint8)).resize((48, 48)) for layout in layouts])
    details = rng.normal(0, 14, (count, 16, 16, 1)).repeat(3, 1).repeat(3, 2)
    return (images + details).clip(0, 255).astype(np.uint8), scenes * images_per_scene // CLASS_SIZE, scenes


def count_scenes_in_several_splits(dataset, scenes):
    splits = dataset.train, dataset.validation, dataset.test
    indices = [[int(source.rpartition("[")[2][:-1]) for source in split.sources] for split in splits]
    return sum(len(np.unique(scenes[rows])) for rows in indices) - len(np.unique(scenes))


def test_photographs_of_one_scene_share_a_split():
    images, labels, scenes = create_photographs(images_per_scene=3)
    dataset = load_dataset((images, labels))
    assert "one scene" in dataset.groups.method
    assert count_scenes_in_several_splits(dataset, scenes) == 0
    ungrouped = load_dataset((images, labels), options=DataOptions(group_column="none"))
    assert count_scenes_in_several_splits(ungrouped, scenes) > 10


def test_independent_images_form_no_scenes():
    images, labels, _ = create_photographs(images_per_scene=1)
    assert load_dataset((images, labels)).groups is None
