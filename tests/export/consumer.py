"""Runs an exported file with the program in docs/export.md, in a process without fastowl."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.test_docs import ROOT, read_code_blocks

CONSUMER_CODE = read_code_blocks(ROOT / "docs/export.md", "python")[1]
_PROLOGUE = """
import sys
sys.modules.update(dict.fromkeys(["fastowl", "fastowl_kernels", "openvino_telemetry"]))
"""
_EPILOGUE = """
run_model, metadata = load_model(sys.argv[1])
if sys.argv[2].endswith(".npy"):
    batch = np.load(sys.argv[2])
else:
    batch = preprocess_images(sys.argv[2:], metadata["preprocessing"])
outputs = [[x.tolist() for x in run_model(batch[:size])] for size in (len(batch), 1)]
print(json.dumps([metadata, outputs]))
"""


def assert_export_matches(learner, path, data, batch=None, **options):
    """Export to `path`, compare with `predict` on `data`, and return the metadata.

    The consumer reads `batch`, or else preprocesses the files in `data` by the metadata.
    """
    if path.suffix == ".onnx":
        pytest.importorskip("onnxscript")
        if find_spec("openvino") is None:
            pytest.skip("needs `pip install --no-deps openvino`")
    learner.export(path, **options)
    if batch is not None:
        np.save(path.with_suffix(".npy"), batch)
    input_paths = data if batch is None else [path.with_suffix(".npy")]
    command = [sys.executable, "-c", _PROLOGUE + CONSUMER_CODE + _EPILOGUE, path, *input_paths]
    metadata, outputs = json.loads(subprocess.check_output(command))
    classes = metadata["classes"]
    expected = learner.predict(data, top_k=len(classes), **options)
    assert classes == learner.classes
    for probabilities, unknown in outputs:
        assert [classes[index] for index in np.argmax(probabilities, 1)] == expected.labels[
            : len(unknown)
        ]
        assert unknown == expected.unknown[: len(unknown)].tolist()
        for index, row in enumerate(probabilities):
            ranked = [row[classes.index(name)] for name in expected.top_labels[index]]
            np.testing.assert_allclose(ranked, expected.top_scores[index], atol=1e-3)
    assert [len(unknown) for _, unknown in outputs] == [len(data), 1]
    assert expected.unknown.any() == (options.get("false_alarms") != 0)
    assert not expected.unknown.all()
    return metadata
