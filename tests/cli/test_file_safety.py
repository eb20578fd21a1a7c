"""No command replaces its inputs, or loses another command's update."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fastowl
from fastowl.cli import main
from fastowl.cli.locking import lock_file
from tests.cli.helpers import read_tree


def test_forced_output_never_replaces_an_input(run_command, tiny_clip_directory, monkeypatch):
    shutil.copytree(tiny_clip_directory, "clip")
    run_command("fit c.owl labeled --backbone clip")
    shutil.copy("week/purple/00.png", "scan.dat")
    Path("list.csv").write_text("path,label\nscan.dat,purple\nweek/yellow/00.png,yellow\n")
    Path("words.txt").write_text("one\n")
    Path("week/purple/IMG_1.CR2").write_bytes(b"raw")
    Path("week/purple/train.parquet").write_bytes(b"table")
    Path("symbolic.csv").symlink_to("week/purple/00.png")
    Path("hard.csv").hardlink_to("week/purple/00.png")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    expected_files = read_tree(".")
    for line in (
        "predict a.owl week --out week/purple/00.png",
        "predict a.owl week --out week/purple/new.png",
        "predict a.owl week --out week/purple/IMG_1.CR2",
        "predict a.owl week --out week/purple/train.parquet",
        "predict a.owl week --out symbolic.csv",
        "predict a.owl week --out hard.csv",
        "predict a.owl week --out a.owl",
        "predict a.owl week --out=~/a.owl",
        "predict a.owl week --out week/../a.owl",
        "predict a.owl week --out .fastowl-sorted.json",
        "predict a.owl week --out sorted --sort-into sorted",
        "predict a.owl list.csv --out list.csv",
        "predict a.owl list.csv --out scan.dat",
        "predict c.owl week --out clip/open_clip_config.json",
        "evaluate a.owl list.csv --out scan.dat",
        "fit scan.dat list.csv --backbone clip",
        "fit clip/open_clip_model.safetensors week --backbone clip",
        "teach a.owl list.csv --save-as scan.dat",
        "embed list.csv scan.dat --backbone clip",
        "report a.owl list.csv scan.dat",
        "report a.owl week words.txt --vocabulary words.txt",
        "discover a.owl week --in-place --out a.owl",
        "discover a.owl week --save-as b.owl --out a.owl",
        "discover a.owl week --save-as b.owl --out b.owl",
        "discover a.owl week --save-as b.owl --out B.owl",
    ):
        assert "input" in run_command(line, "--force", exit_code=1).err.splitlines()[-1], line
        assert read_tree(".") == expected_files, line


def test_special_file_is_refused_before_the_model_changes(run_command):
    os.mkfifo("pipe")
    output = run_command("discover a.owl week --in-place --out pipe --force", exit_code=1)
    assert "not a regular file" in output.err
    assert len(fastowl.load("a.owl").classes) == 3


def test_force_replaces_an_earlier_output_inside_the_data_directory(run_command):
    Path("week/predictions.csv").write_text("outdated")
    run_command("predict a.owl week --out week/predictions.csv --force")
    assert Path("week/predictions.csv").read_text("utf-8-sig").startswith("path,label,")


def test_concurrent_in_place_commands_keep_both_updates(run_command, monkeypatch):
    Path("link.owl").symlink_to("a.owl")
    save, save_barrier = fastowl.Owl.save, threading.Barrier(2)

    def save_with_other_command(owl, path):
        # Without a lock, both commands pass their version check and meet here.
        with suppress(threading.BrokenBarrierError):
            save_barrier.wait(timeout=1)
        save(owl, path)

    monkeypatch.setattr(fastowl.Owl, "save", save_with_other_command)
    lines = ["rename a.owl red crimson --in-place", "rename link.owl blue navy --in-place"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(main, map(str.split, lines))) == [0, 0]
    assert sorted(fastowl.load("a.owl").classes) == ["crimson", "green", "navy"]
    assert not list(Path().glob(".*"))


def test_in_place_keeps_a_concurrent_save_from_python(run_command, monkeypatch):
    merge = fastowl.Owl.merge

    def merge_after_other_save(owl, *names):
        fastowl.load("a.owl").rename({"green": "lime"}).save("a.owl")
        return merge(owl, *names)

    monkeypatch.setattr(fastowl.Owl, "merge", merge_after_other_save)
    error = run_command("merge a.owl red blue --in-place", exit_code=1).err
    assert "changed meanwhile" in error
    assert sorted(fastowl.load("a.owl").classes) == ["blue", "lime", "red"]


def test_lock_excludes_other_holders_although_its_file_is_deleted(tmp_path):
    path = tmp_path / "counter"
    path.write_text("0")

    def increment_counter(_):
        with lock_file(path):
            value = int(path.read_text())
            time.sleep(0.002)
            path.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(40)))
    assert read_tree(tmp_path) == {"counter": b"40"}
