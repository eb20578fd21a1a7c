import numpy as np
import pytest
import torch

from fastowl.data.labels import attach_groups
from fastowl.data.readers import read_images
from fastowl.data.readers.embeddings import read_embeddings
from fastowl.data.samples import InputTypeError
from tests.data.helpers import read_labeled, write_images
from tests.factories import make_color_images


@pytest.mark.parametrize(
    "labels",
    [
        [3, 7],
        [3.0, 7.0],
        np.array([3, 7]),
        np.array([3, 7], np.float32),
        list(np.array([3, 7], np.float16)),
        torch.tensor([3.0, 7.0]),
        np.array(["a", "b"]),
    ],
)
def test_labels_become_python_scalars(labels):
    _, actual = read_labeled(make_color_images("red", 2), labels)
    assert actual == list(labels)
    assert {type(label) for label in actual} <= {int, str}


@pytest.mark.parametrize("label", [1.5, float("nan"), float("inf"), None, [1]])
def test_invalid_label_raises(label):
    with pytest.raises(InputTypeError, match="labels must be strings or integers"):
        read_labeled(make_color_images("red", 2), [1, label])


def test_groups_follow_selection():
    for inputs in (read_images(make_color_images("red", 3)), read_embeddings(np.eye(3))):
        assert attach_groups(inputs, None).groups is None
        assert attach_groups(inputs, np.array([4, np.nan, 5])).select([2, 1]).groups == [5, None]
        with pytest.raises(ValueError, match="got 2 groups for 3"):
            attach_groups(inputs, ["a", "b"])


def test_skipping_keeps_labels_and_groups_aligned(tmp_path):
    write_images(tmp_path, "a.png", "d.png")
    (tmp_path / "b.png").write_text("corrupt")
    paths = [tmp_path / f"{stem}.png" for stem in "abcd"]
    images = read_images(paths, list("abcd"), groups=range(4), skip_unreadable=True)
    assert images.sources == [paths[0], paths[3]]
    assert (images.labels, images.groups) == (["a", "d"], [0, 3])
    assert images.skipped == (
        (str(paths[1]), "not an image file"),
        (str(paths[2]), "No such file or directory"),
    )
    with pytest.raises(ValueError, match="2 were skipped, so pass them to read_images"):
        read_labeled(images, list("abcd"))
    with pytest.raises(ValueError, match=r"no images that can be read: .*b.png .* and 1 more"):
        read_images(paths[1:3], skip_unreadable=True)
