import json
from pathlib import Path

import torch

from tests.learners.cases import KNOWN_COLORS


def test_export_writes_the_model_and_replaces_it_only_with_force(run_command):
    Path("a.pt2").write_bytes(b"previous")
    assert "--force" in run_command("export a.owl a.pt2", exit_code=1).err
    assert ".onnx or .pt2" in run_command("export a.owl a.bin", exit_code=1).err
    assert Path("a.pt2").read_bytes() == b"previous"
    run_command("export a.owl a.pt2 --force --false-alarms 0.2")
    files = {"fastowl.json": ""}
    torch.export.load("a.pt2", extra_files=files)
    metadata = json.loads(files["fastowl.json"])
    assert (metadata["classes"], metadata["false_alarms"]) == (KNOWN_COLORS, 0.2)
