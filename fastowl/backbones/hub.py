"""Finding the library that loads a model directory or a Hugging Face repository."""

import json
import re
from pathlib import Path
from typing import Literal, NamedTuple

from fastowl.backbones.errors import wrap_loading_errors

type Library = Literal["open_clip", "timm", "transformers"]

# In order of precedence: some CLIP repositories have both files.
_CONFIG_FILENAMES = ("open_clip_config.json", "config.json")
_REPOSITORY_PATTERN = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)")


class ModelLocation(NamedTuple):
    """A library, and the name under which it loads a model."""

    library: Library
    model_name: str


def locate_model(name: str) -> ModelLocation | None:
    """Return the location of directory or repository `name`, or None if it is neither.

    Raises:
        WeightsError: If the hub is unreachable, or the model's configuration is unreadable.
    """
    with wrap_loading_errors(name):
        for path in (Path(name) / filename for filename in _CONFIG_FILENAMES):
            if path.is_file():
                return _select_library(path, "local-dir", name)
        match = _REPOSITORY_PATTERN.fullmatch(name)
        if match and not Path(name).exists() and (config_path := _download_config(match[1])):
            return _select_library(config_path, "hf-hub", match[1])
    return None


def _download_config(repository: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import (
        EntryNotFoundError,
        GatedRepoError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
    )

    for filename in _CONFIG_FILENAMES:
        try:
            return Path(hf_hub_download(repository, filename))
        except GatedRepoError:
            raise
        except LocalEntryNotFoundError:  # Offline, where the next file may be in the cache.
            if filename == _CONFIG_FILENAMES[-1]:
                raise
        except (EntryNotFoundError, RepositoryNotFoundError):
            continue
    return None


def _select_library(config_path: Path, scheme: str, location: str) -> ModelLocation:
    if config_path.name == "open_clip_config.json":
        return ModelLocation("open_clip", f"{scheme}:{location}")
    if "architecture" in json.loads(config_path.read_bytes()):
        return ModelLocation("timm", f"{scheme}:{location}")
    return ModelLocation("transformers", location)
