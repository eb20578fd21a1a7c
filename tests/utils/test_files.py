import errno
import os
import subprocess
import sys
import time

import pytest

from fastowl.utils.files import open_atomic

fcntl = pytest.importorskip("fcntl")

WRITER_CODE = """
import sys
from fastowl.utils.files import open_atomic
with open_atomic(sys.argv[1]) as file:
    file.write(b"new")
    print(flush=True)
    sys.stdin.read()
"""


def write_file(path, content=b"old", **options):
    with open_atomic(path, **options) as file:
        file.write(content)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def set_age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def start_writer(path):
    """Return a process that is inside `open_atomic` until its standard input is closed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writer = subprocess.Popen([sys.executable, "-c", WRITER_CODE, path], env=environment, **pipes)
    assert writer.stdout.readline()
    return writer


@pytest.mark.parametrize("durable", [True, False])
def test_next_write_removes_the_part_file_of_a_killed_writer(tmp_path, durable):
    write_file(tmp_path / "model")
    with start_writer(tmp_path / "model") as writer:
        writer.kill()
    assert len(list(tmp_path.glob(".*.part"))) == 1
    write_file(tmp_path / "other", durable=durable)
    assert list_names(tmp_path) == ["model", "other"]
    assert (tmp_path / "model").read_bytes() == b"old"


def test_live_writer_keeps_its_part_file_at_any_age(tmp_path):
    with start_writer(tmp_path / "model") as writer:
        set_age(next(tmp_path.glob(".*.part")), hours=1000)
        write_file(tmp_path / "model")
    assert writer.returncode == 0
    assert (tmp_path / "model").read_bytes() == b"new"
    assert list_names(tmp_path) == ["model"]


def test_writers_in_one_process_keep_their_part_files(tmp_path):
    with open_atomic(tmp_path / "outer") as file:
        file.write(b"outer")
        file.close()
        write_file(tmp_path / "inner")
    assert (tmp_path / "outer").read_bytes() == b"outer"


def test_writer_retries_if_its_part_file_is_removed_before_the_lock(tmp_path, monkeypatch):
    def write_then_lock(file, operation):
        monkeypatch.undo()
        write_file(tmp_path / "other")
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", write_then_lock)
    write_file(tmp_path / "model")
    assert list_names(tmp_path) == ["model", "other"]


@pytest.mark.parametrize(("prefix", "has_locks"), [(".fastowl-", True), (".fastowl-tmp-", False)])
def test_part_file_without_a_lock_is_removed_after_a_day(tmp_path, monkeypatch, prefix, has_locks):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    part_path = tmp_path / f"{prefix}0123456789abcdef.part"
    part_path.touch()
    for hours, should_exist in [(23, True), (25, False)]:
        set_age(part_path, hours)
        write_file(tmp_path / "model")
        assert part_path.exists() == should_exist


def test_other_part_files_are_kept(tmp_path):
    names = [".fastowl-notes.part", "download.part"]
    for name in names:
        (tmp_path / name).touch()
        set_age(tmp_path / name, hours=1000)
    write_file(tmp_path / "model")
    assert list_names(tmp_path) == [*names, "model"]


def test_non_durable_writes_scan_a_directory_once(tmp_path, monkeypatch):
    scanned_paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned_paths.append(path) or scandir(path))
    for index in range(5):
        write_file(tmp_path / str(index), durable=False)
    assert scanned_paths == [tmp_path]


def test_exception_preserves_the_old_file(tmp_path):
    write_file(tmp_path / "model")
    with pytest.raises(TypeError):
        write_file(tmp_path / "model", "not bytes")
    assert list_names(tmp_path) == ["model"]
    assert (tmp_path / "model").read_bytes() == b"old"
