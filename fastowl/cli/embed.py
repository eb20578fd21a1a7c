"""The `embed` command."""

lazy import numpy as np

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command
lazy from fastowl.learners.owl import Owl
lazy from fastowl.utils.files import open_atomic
lazy from fastowl.utils.tensors import concatenate_batches


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's command to `subparsers`."""
    summary = "write each image's embedding to a NumPy archive"
    parser = add_learner_command(subparsers, "embed", summary, _run_embed, has_model=False)
    parser.add_argument("out", type=options.parse_path, help="the .npz file to write")


def _run_embed(context: CommandContext) -> None:
    images = context.read_image_data()
    # `Owl` embeds through the cache, which `Backbone.embed` does not use.
    owl = Owl(context.load_backbone(Owl.backbone), **context.runtime_options)
    chunks = map(owl.loaded_backbone.project_features, owl.embed_images(images))
    arrays = {"embeddings": concatenate_batches(chunks, len(images)).cpu().numpy()}
    arrays["inputs"] = np.array(images.names)
    if images.labels is not None:
        arrays["labels"] = np.array(images.labels)
    if context.is_main_process:
        with open_atomic(context.arguments.out) as file:
            np.savez(file, allow_pickle=False, **arrays)
