import csv
import io
from pathlib import Path


def read_tree(root):
    """Return the content of every file under `root`, by relative path."""
    paths = (path for path in Path(root).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def read_images_in(root):
    """Return the entries of `read_tree` that are not hidden."""
    return {path: data for path, data in read_tree(root).items() if not path.startswith(".")}


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
