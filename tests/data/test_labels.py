import numpy as np
import pytest
from data.source_files import create_noise_images

from ensemble.data import load_dataset
from ensemble.data.labels import encode_array, infer_class_names, match_classes
from ensemble.errors import InputError


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        (["cat", "CAT", "ｃａｔ", "dog"], ["cat", "dog"]),
        (["cat", "CAT", "CAT", "Cat.", "dog"], ["CAT", "dog"]),
        (["Great Dane", "great_dane", "great_dane", "great-dane", "No", "no"], ["great_dane", "no"]),
        (["ﾈｺ", "ネコ", "ネコ", "Ａ", "A"], ["A", "ネコ"]),
        (["a", "A", "letter b", "letter B"], ["A", "a", "letter B", "letter b"]),
        (["Am", "AM", "Co", "CO", "Am7", "AM7"] * 3, ["AM", "Am", "AM7", "Am7", "CO", "Co"]),
        (["Fe"] * 20 + ["FE", "cat", "CAT", "ok", "OK", "Zn", "Ｚｎ"] * 3, ["cat", "Fe", "ok", "Zn"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["A+", "A-", "C", "C++", "R", "ℝ"], ["A+", "A-", "C", "C++", "R", "ℝ"]),
        (["1_2", "12", "1.2", "-12", "²", "2"], ["1.2", "1_2", "2", "12", "-12", "²"]),
    ],
)
def test_only_spelling_variants_are_merged(labels, expected_classes):
    assert list(infer_class_names(encode_array(labels, "y"))) == expected_classes


def test_spelling_variants_do_not_change_fingerprint():
    variants, canonical = ["cat", "cat", "CAT", "ｃａｔ", "dog", "Dog"] * 5, (["cat"] * 4 + ["dog"] * 2) * 5
    assert (
        load_dataset((create_noise_images(30), variants)).fingerprint
        == load_dataset((create_noise_images(30), canonical)).fingerprint
    )


def test_exact_class_name_takes_precedence_over_spelling_key():
    assert np.array_equal(
        match_classes(encode_array(["cat", "CAT", "DOG"], "y"), ["CAT", "cat", "dog"], "y"), [1, 0, 2]
    )
    with pytest.raises(InputError, match="lacks: 'Cat'"):
        match_classes(encode_array(["Cat"], "y"), ["CAT", "cat", "dog"], "y")
