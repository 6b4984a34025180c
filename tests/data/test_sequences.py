import numpy as np
import pytest
from data.source_files import create_noise_images
from data.synthetic_images import create_photos
from PIL import Image

from ensemble.data.decoded_images import decode_for_new_run
from ensemble.data.duplicates import find_connected_components
from ensemble.data.grouping.sequences import find_sequence_pairs
from ensemble.data.readers.dispatch import read_source
from ensemble.options import DataOptions


def create_videos(video_count, frame_count, seed=0):
    """Pan across each photo by one pixel per frame."""
    photos = create_photos(video_count, side=48 + frame_count, seed=seed)
    return np.stack([photo[:48, left : left + 48] for photo in photos for left in range(frame_count)])


def find_runs(source):
    decoded = decode_for_new_run(read_source(source, DataOptions()), DataOptions(), None, None, None)
    return find_connected_components(len(decoded.keys), find_sequence_pairs(decoded))


@pytest.mark.parametrize("channels", [slice(3), slice(1)])
def test_frames_of_each_video_form_one_run(channels):
    runs = find_runs((create_videos(18, 6)[..., channels], np.arange(108) // 36)).reshape(18, 6)
    assert (runs == runs[:, :1]).all() and len(np.unique(runs)) == 18


def test_files_are_in_natural_order(tmp_path):
    for index, frame in enumerate(create_videos(12, 6)):
        (tmp_path / f"class{index // 36}").mkdir(exist_ok=True)
        Image.fromarray(frame).save(tmp_path / f"class{index // 36}" / f"frame{index}.png")
    assert np.unique(find_runs(tmp_path), return_counts=True)[1].tolist() == [6] * 12


def test_independent_shuffled_and_repeated_images_form_no_run():
    photos, labels = create_photos(120, side=48), np.arange(120) // 60
    shuffled = np.random.default_rng(0).permutation(create_videos(20, 6))
    for images in (photos, shuffled, photos[:40].repeat(3, axis=0), create_noise_images(120)):
        assert len(np.unique(find_runs((images, labels)))) == 120


def test_only_the_class_with_sequences_has_runs():
    images = np.concatenate([create_videos(6, 6), create_photos(144, side=48, seed=1)])
    runs = find_runs((images, np.arange(180) // 36))
    assert (len(np.unique(runs[:36])), len(np.unique(runs[36:]))) == (6, 144)


def test_one_video_per_class_is_cut_into_enough_runs():
    sizes = np.unique(find_runs((create_videos(2, 60), np.arange(120) // 60)), return_counts=True)[1]
    assert sizes.max() < 15 and len(sizes) <= 20


def test_runs_do_not_cross_source_splits():
    frames, labels = create_videos(24, 6), np.arange(144) // 72
    runs = find_runs(((frames[::2], labels[::2]), (frames[1::2], labels[1::2])))
    assert not set(runs[:72]) & set(runs[72:]) and len(np.unique(runs)) <= 48
