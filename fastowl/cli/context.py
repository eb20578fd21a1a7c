"""The state of one command that runs a learner: its processes, inputs and model file."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

lazy import torch
lazy import torch.distributed as dist

from fastowl.cli import options, paths
from fastowl.cli.locking import lock_file
from fastowl.cli.output import format_count, format_labels
lazy from fastowl.backbones.backbone import Backbone
lazy from fastowl.cache.embeddings import EmbeddingCache
lazy from fastowl.data.readers import read_images
lazy from fastowl.data.readers.embeddings import read_embeddings
lazy from fastowl.data.samples import ImageSet, Inputs
lazy from fastowl.data.text import read_text
lazy from fastowl.data.transforms import ResizeMode
lazy from fastowl.learners.base import Learner
lazy from fastowl.learners.checkpoint import decode_backbone_spec
lazy from fastowl.learners.loading import restore_learner
lazy from fastowl.learners.model_file import read_model
lazy from fastowl.learners.owl import Owl
lazy from fastowl.utils.typing import Group, Label


class CommandContext:
    """Validates a command's output paths on creation, then reads its inputs and saves its result.

    Under `torchrun` every process computes, and only the main process writes.

    Attributes:
        arguments: The parsed command line.
        is_main_process: Whether this process writes files and messages.
        runtime_options: The learner's `cache` and `progress`.
    """

    def __init__(self, arguments: Namespace, group: Group) -> None:
        self.arguments = arguments
        self.is_main_process = group is None or dist.get_rank(group) == 0
        self.runtime_options: dict[str, Any] = {
            "cache": EmbeddingCache(0) if arguments.no_cache else EmbeddingCache(),
            "progress": None if self.is_main_process and not arguments.quiet else False,
        }
        self._group = group
        self._is_in_place = bool(self.get_option("in_place"))
        self._save_path: Path | None = self.get_option("save_as")
        if self._is_in_place or self.get_option("create"):
            self._save_path = arguments.model
        if self.get_option("dry_run"):
            self._save_path = None
        self._loaded_version: tuple[int, ...] | None = None
        self._loaded_classes: list[Label] | None = None
        self._validate_paths()

    def get_option(self, name: str) -> Any:
        """Return the argument `name`, or None if the command does not declare it."""
        return getattr(self.arguments, name, None)

    def log_message(self, message: str) -> None:
        """Print a status message to standard error, unless `--quiet` was given."""
        if self.is_main_process and not self.arguments.quiet:
            print(message, file=sys.stderr)

    def read_data(self) -> Inputs:
        """Read DATA with the reader options, and list the skipped files on standard error.

        Raises:
            FileNotFoundError: If DATA does not exist.
            ValueError: If DATA is malformed, contains an output path, or does not suit an option.
        """
        read_options = {name: self.get_option(name) for name in options.READ_OPTIONS}
        if self._has_embedding_data():
            for name in filter(
                self.get_option, (*read_options, "sort_into", "vocabulary", "resize_mode")
            ):
                raise ValueError(
                    f"{options.format_option(name)} needs images, "
                    f"but {self.arguments.data} holds embeddings"
                )
            return read_embeddings(self.arguments.data)
        images = read_images(self.arguments.data, **read_options)
        self._protect_inputs(chain(images.names, (name for name, _ in images.skipped)))
        if self.arguments.skip_unreadable and self.is_main_process:
            for name, reason in images.skipped:
                print(f"skipped {name}: {reason}", file=sys.stderr)
        return images

    def read_image_data(self) -> ImageSet:
        """Call `read_data`, and raise `ValueError` if DATA holds embeddings."""
        if not isinstance(images := self.read_data(), ImageSet):
            raise ValueError(f"{self.arguments.data} holds embeddings, but images are required")
        return images

    def read_vocabulary(self) -> list[str]:
        """Return the non-empty lines of `--vocabulary`, or an empty list without that option."""
        if not (path := self.arguments.vocabulary):
            return []
        if not (names := list(filter(None, map(str.strip, read_text(path).splitlines())))):
            raise ValueError(f"--vocabulary must list at least one name, but {path} is empty")
        return names

    def load_backbone(
        self, default_name: object, resize_mode: ResizeMode | None = None
    ) -> Backbone:
        """Load `--backbone`, or else `default_name`. With None, it keeps its own resize mode."""
        return load_backbone(self.arguments, default_name, self._group, resize_mode)

    def configure_new_learner(self, learner: Learner[Any]) -> Learner[Any]:
        """Return a copy of the unfitted `learner` with its backbone and runtime options."""
        if not self._has_embedding_data():
            resize_mode = self.get_option("resize_mode") or learner.pipeline.resize_mode
            backbone = self.load_backbone(learner.backbone, resize_mode)
            return replace(learner, backbone=backbone, **self.runtime_options)
        validate_accepts_embeddings(learner, self.arguments.data)
        return replace(learner, backbone=None, **self.runtime_options)

    def load_learner(self) -> Learner[Any]:
        """Return the learner in MODEL or, with `--create`, a new `Owl`.

        Raises:
            FileNotFoundError: If MODEL does not exist.
            ValueError: If MODEL is invalid, or takes another input type than DATA holds.
        """
        arguments = self.arguments
        if self.get_option("create"):
            return self.configure_new_learner(Owl())
        self._loaded_version = _get_file_version(arguments.model)
        checkpoint = read_model(arguments.model)
        spec = decode_backbone_spec(checkpoint.record["backbone"])
        if self.get_option("data") and self._has_embedding_data() != (spec is None):
            expected_type = "images" if spec else "embeddings in an .npz file"
            raise ValueError(f"{arguments.model} takes {expected_type}, got {arguments.data}")
        backbone = arguments.backbone
        if spec:
            self._protect_inputs(chain(*map(paths.list_backbone_files, (spec.name, spec.weights))))
            if arguments.int8 is not None:
                spec = replace(spec, dtype="int8" if arguments.int8 else None)
            if arguments.device or arguments.int8 is not None or self._group:
                backbone = spec.load_backbone(backbone, device=arguments.device, group=self._group)
        learner = restore_learner(checkpoint, backbone, **self.runtime_options)
        self._loaded_classes = learner.classes
        return learner

    def load_owl(self) -> Owl:
        """Call `load_learner` for a command that only `Owl` supports."""
        if not isinstance(learner := self.load_learner(), Owl):
            raise self.create_unsupported_error(learner)
        return learner

    def create_unsupported_error(self, learner: Learner[Any]) -> ValueError:
        """Return the error for a `learner` that lacks the method of this command."""
        return ValueError(f"{type(learner).__name__} cannot {self.arguments.command}; Owl can")

    def save_learner(self, learner: Learner[Any]) -> None:
        """Save `learner` as `--in-place`, `--save-as` or `--create` specifies.

        Raises:
            ValueError: If `learner` has no classes.
            OSError: If a program that does not take the lock has written the file meanwhile.
        """
        if not self.is_main_process or self._save_path is None:
            return
        if not learner.classes:
            raise ValueError(f"no class would remain, so {self._save_path} was not written")
        if not self._is_in_place:
            paths.validate_output_path(self._save_path, force=self.arguments.force)
        elif _get_file_version(self._save_path) != self._loaded_version:
            raise OSError(f"{self._save_path} was changed meanwhile; run the command again")
        learner.save(self._save_path)
        class_count = format_count(len(learner.classes), "class", "classes")
        clauses = [f"saved {class_count} to {self._save_path}"]
        if (old_classes := self._loaded_classes) is not None:
            for verb, classes, excluded_classes in (
                ("added", learner.classes, set(old_classes)),
                ("removed", old_classes, set(learner.classes)),
            ):
                if changed_classes := [name for name in classes if name not in excluded_classes]:
                    clauses.append(f"{verb} {format_labels(changed_classes)}")
        self.log_message("; ".join(clauses))

    @contextmanager
    def lock_model(self) -> Iterator[None]:
        """Keep other commands from writing the model file that this command will write."""
        with ExitStack() as stack:
            if self.is_main_process and self._save_path:
                stack.enter_context(lock_file(self._save_path))
            if self._group:
                dist.barrier(self._group)  # No process reads the file before the lock is held.
            yield

    def _has_embedding_data(self) -> bool:
        return bool(self.arguments.data.suffix.lower() == ".npz")

    def _list_output_paths(self) -> list[Path]:
        """Return the files that the command creates or replaces, other than by `--in-place`."""
        output_paths = (None if self._is_in_place else self._save_path, self.get_option("out"))
        return [path for path in output_paths if path and self.is_main_process]

    def _validate_paths(self) -> None:
        sort_directory = self.get_option("sort_into")
        if self.get_option("link") and not sort_directory:
            raise ValueError("--link needs --sort-into")
        if not self.is_main_process:
            return
        if sort_directory:
            paths.validate_sort_directory(sort_directory, self.arguments.data)
        if self._is_in_place and not self.arguments.model.is_file():
            raise FileNotFoundError(f"there is no file {self.arguments.model}")
        other_paths = [
            *filter(None, map(self.get_option, ("data", "vocabulary", "sort_into"))),
            *paths.list_backbone_files(self.arguments.backbone),
            *paths.list_backbone_files(self.get_option("clip")),
        ]
        if self._save_path:
            paths.validate_distinct_path(self._save_path, other_paths)
        if output_path := self.get_option("out"):
            other_paths += filter(None, (self.get_option("model"), self._save_path))
            paths.validate_distinct_path(output_path, other_paths)
        for path in self._list_output_paths():
            paths.validate_output_path(path, force=self.arguments.force)

    def _protect_inputs(self, input_paths: Iterable[str | Path]) -> None:
        """Raise `ValueError` if an output would replace one of `input_paths`."""
        if existing_paths := list(filter(Path.exists, self._list_output_paths())):
            input_paths = list(input_paths)
            for path in existing_paths:
                paths.validate_distinct_path(path, input_paths)


def add_learner_command(
    subparsers: options.Subparsers,
    name: str,
    summary: str,
    run_command: Callable[[CommandContext], None],
    *,
    has_model: bool = True,
    has_data: bool = True,
) -> ArgumentParser:
    """Add a command that runs in a `CommandContext`.

    Args:
        subparsers: Receives the command.
        name: The name of the command.
        summary: Its line in `--help`.
        run_command: Its implementation.
        has_model: Whether it takes the positional argument MODEL.
        has_data: Whether it takes the positional argument DATA.

    Returns:
        The command's parser, which has the runtime options.
    """

    def run_in_context(arguments: Namespace) -> None:
        with _create_process_group() as group:
            context = CommandContext(arguments, group)
            with context.lock_model():
                run_command(context)

    parser = options.add_command(subparsers, name, summary, run_in_context)
    if has_model:
        options.add_model_argument(parser)
    if has_data:
        options.add_data_arguments(parser)
    options.add_runtime_options(parser)
    return parser


def load_backbone(
    arguments: Namespace,
    default_name: object,
    group: Group = None,
    resize_mode: ResizeMode | None = None,
) -> Backbone:
    """Load `--backbone`, or else `default_name`, with `--device` and `--int8`."""
    return Backbone(
        arguments.backbone or str(default_name),
        device=arguments.device,
        dtype=torch.int8 if arguments.int8 else None,
        group=group,
        resize_mode=resize_mode,
    )


def validate_accepts_embeddings(learner: Learner[Any], data_path: Path) -> None:
    """Raise `ValueError` unless `learner` can read the embeddings in `data_path`."""
    if not learner.accepts_embeddings:
        raise ValueError(f"{type(learner).__name__} needs images, but {data_path} holds embeddings")


@contextmanager
def _create_process_group() -> Iterator[Group]:
    """Yield the group of all processes that `torchrun` started, or None without `torchrun`."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever `path` is written, or None if it does not exist."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
