"""Classification of files and directories by name."""

import os
import re

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".qoi"),
)
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".gpr", ".iiq", ".kdc"),
    *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl"),
    *(".sr2", ".srf", ".srw", ".x3f", ".jxl", ".jxr", ".psd", ".xcf", ".svg", ".exr", ".hdr"),
    *(".dcm", ".fits", ".czi", ".nd2", ".svs"),
)
# Annotations, sidecars, code and models, which do not make their directory a class.
_AUXILIARY_SUFFIXES = (
    *(".txt", ".md", ".rst", ".csv", ".tsv", ".xls", ".xlsx", ".json", ".jsonl", ".xml", ".xmp"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".html", ".db", ".sqlite", ".aae"),
    *(".py", ".ipynb", ".sh", ".mat", ".npz", ".pkl", ".parquet", ".cache", ".lnk", ".url"),
    *(".owl", ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".lock", "readme", "license", "\r"),
)
# Recycle bins, snapshots and thumbnail caches of operating systems, NAS devices and photo managers.
# The upper-case names are case-sensitive, as `recycled` is a plausible class.
_SYSTEM_NAME_PATTERN = re.compile(
    r"""(?xs) \..* | RECYCLE[RD] | FOUND\.\d{3} | (?i:
        [#@$] recycle (\.bin)? | [#@~] (recently-)? snapshots? | trashbox
        | @ (eadir | __thumb | tmp | sharebin | sharesnap | transcode | syno\w*)
        | __macosx | __pycache__ | _vti_cnf | lost\+found | .*\.lrdata
        | system\ volume\ information | network\ trash\ folder | temporary\ items
    )"""
)
_SPLIT_NAME_PATTERN = re.compile(
    r"""(?xi) ((seg|images?|imgs?|data) [\W_]*)? [\W\d_]*
    ((?P<train> train(ing|val)?) | (?P<test> test(ing)?) | (?P<validation> val(id(ation)?)? | dev
    | eval(uation)?)) [\W\d_]* (set|data|images?|imgs?|split)? [\W\d_]*"""
)


def is_image_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the extension of a supported image format."""
    return os.fspath(path).lower().endswith(_IMAGE_SUFFIXES)


def is_unsupported_image_path(path: str) -> bool:
    """Return whether `path` has the extension of a RAW or other undecodable image format."""
    return path.lower().endswith(_UNSUPPORTED_IMAGE_SUFFIXES)


def is_auxiliary_path(path: str) -> bool:
    """Return whether `path` names a file that commonly accompanies a dataset's images."""
    return path.lower().endswith(_AUXILIARY_SUFFIXES)


def is_system_name(name: str) -> bool:
    """Return whether `name` is hidden, or a recycle bin, snapshot or thumbnail directory."""
    return _SYSTEM_NAME_PATTERN.fullmatch(name) is not None


def parse_split_name(name: str) -> str | None:
    """Return "train", "test" or "validation" if `name` names that split, as `val2017` does."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name)
    return match and next(split for split, text in match.groupdict().items() if text)
