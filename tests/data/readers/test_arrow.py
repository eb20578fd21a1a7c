import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastowl.data.readers import read_images
from tests.data.helpers import decode_pixels, encode_image
from tests.factories import make_color_images


def write_parquet(file, labels):
    cells = [
        {"bytes": encode_image(image), "path": None}
        for image in make_color_images("red", len(labels))
    ]
    features = {
        "fine_label": {"names": ["oak", "rose"]},
        "coarse_label": {"names": ["tree", "flower"]},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = {"img": cells, "fine_label": labels, "coarse_label": labels}
    pq.write_table(pa.table(columns, metadata=metadata), file)


def test_parquet_shards_are_concatenated(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [1, 0])
    write_parquet(tmp_path / "train-1.parquet", [0])
    for data in (tmp_path, sorted(tmp_path.iterdir())):
        images = read_images(data)
        assert images.labels == ["rose", "oak", "oak"]
        assert images.coarse_labels == {"oak": "tree", "rose": "flower"}
        assert decode_pixels(images)[0] == make_color_images("red", 2)[0].tobytes()
    assert read_images(tmp_path, label_column="coarse_label").labels == ["flower", "tree", "tree"]
    write_parquet(tmp_path / "test-0.parquet", [-1])
    assert read_images(tmp_path / "test-0.parquet").labels is None
    with pytest.raises(ValueError, match="several splits"):
        read_images(tmp_path)


def test_parquet_with_paths_is_a_manifest(tmp_path):
    pq.write_table(pa.table({"path": ["a.png"], "label": [3]}), tmp_path / "list.parquet")
    images = read_images(tmp_path / "list.parquet")
    assert (list(images.sources), images.labels) == ([tmp_path / "a.png"], [3])
