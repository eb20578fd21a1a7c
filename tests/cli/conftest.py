import shlex
from pathlib import Path

import pytest

from fastowl.cli import main
from tests.factories import write_class_directories
from tests.learners.cases import KNOWN_COLORS, NEW_COLORS


@pytest.fixture
def run_command(tiny_clip_directory, tmp_path, monkeypatch, capsys):
    """A function that runs a command line beside a fitted `a.owl`, and returns its output."""

    def run_command(line, *more_arguments, exit_code=0):
        actual_code = main([*shlex.split(line), *map(str, more_arguments)])
        output = capsys.readouterr()
        assert actual_code == exit_code, output.err
        return output

    monkeypatch.chdir(tmp_path)
    write_class_directories(Path("labeled"), KNOWN_COLORS, 12)
    write_class_directories(Path("week"), NEW_COLORS, 12)
    run_command("fit a.owl labeled --backbone", tiny_clip_directory)
    return run_command
