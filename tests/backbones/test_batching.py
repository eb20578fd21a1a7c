import ctypes
import threading

import pytest
import torch
from PIL import Image

from fastowl.backbones import batching
from fastowl.data.images import UnreadableImageError
from fastowl.data.transforms import ImageTransform, View
from tests.factories import make_color_images

TRANSFORM = ImageTransform(16, 1.0, Image.Resampling.BICUBIC)
VIEWS = [View(image, seed or None) for seed, image in enumerate(make_color_images("red", 300))]
DEVICE = torch.device("cpu")


@pytest.fixture
def _use_three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("_use_three_threads")
@pytest.mark.parametrize("view_count", [1, 2, 7, 300])
def test_run_batches_preserves_order(view_count):
    chunks = batching.run_batches(lambda pixels: pixels, VIEWS[:view_count], TRANSFORM, 197, DEVICE)
    assert torch.equal(torch.cat(list(chunks)).cpu(), TRANSFORM.transform_batch(VIEWS[:view_count]))


def test_accelerator_loader_preserves_order():
    batches = list(batching._load_with_threads(VIEWS, TRANSFORM))
    assert [len(batch) for batch in batches] == [256, 44]
    assert torch.equal(torch.cat(batches), TRANSFORM.transform_batch(VIEWS))


@pytest.mark.usefixtures("_use_three_threads")
def test_thread_limit_applies_to_workers_only():
    def get_thread_count(pixels):
        return torch.tensor([torch.get_num_threads()])

    chunks = batching._run_cpu_workers(get_thread_count, VIEWS, TRANSFORM, 4)
    assert set(torch.cat(list(chunks)).tolist()) == {1}
    thread_counts = [torch.get_num_threads()]
    thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert thread_counts == [3, 3]


@pytest.mark.usefixtures("_use_three_threads")
def test_thread_limit_applies_to_mkl():
    get_max_threads = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Get_Max_Threads", None)
    if get_max_threads is None:
        pytest.skip("needs MKL")
    thread_count = get_max_threads()
    chunks = batching._run_cpu_workers(
        lambda pixels: torch.tensor([get_max_threads()]), VIEWS[:12], TRANSFORM, 4
    )
    assert set(torch.cat(list(chunks)).tolist()) == {1}
    assert get_max_threads() == thread_count > 1


def test_missing_file_error_names_the_file(tmp_path):
    views = [*VIEWS[:5], View(tmp_path / "missing.png")]
    with pytest.raises(UnreadableImageError, match=r"missing\.png"):
        list(batching.run_batches(lambda pixels: pixels, views, TRANSFORM, 197, DEVICE))
