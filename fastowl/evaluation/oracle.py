"""The ground-truth-text row of DMCL's table 5. It reads hidden labels, so it is not exported."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.text import TextEncoder
from fastowl.cache.views import Batch
from fastowl.data.images import hash_image
from fastowl.data.samples import ImageSet
from fastowl.learners.cgcd.dmcl import DMCL
from fastowl.learners.cgcd.prompt_generator import build_class_prompts
from fastowl.learners.cgcd.text_branch import TextBranch
from fastowl.stats.metrics import encode_labels


@dataclass(eq=False)
class OracleDMCL(DMCL):
    """DMCL whose text feature for an image is the prompt of its true class.

    Args:
        ground_truth: Labeled sets that contain every image that the learner will be given.
    """

    ground_truth: Sequence[ImageSet] = field(default=(), repr=False)

    def _create_text_branch(self, generator: torch.Generator) -> TextBranch:
        text_encoder = self.pipeline.load_text_encoder()
        return _GroundTruthTextBranch(self.loaded_backbone, text_encoder, self.ground_truth)


class _GroundTruthTextBranch(TextBranch):
    """Looks up each image's class prompt by the hash of the image."""

    def __init__(
        self, backbone: Backbone, text_encoder: TextEncoder, ground_truth: Sequence[ImageSet]
    ) -> None:
        super().__init__(backbone)
        labels = [label for images in ground_truth for label in images.labels or ()]
        class_names, targets = encode_labels(labels)
        hashes = (hash_image(source) for images in ground_truth for source in images.sources)
        self.target_by_hash = dict(zip(hashes, targets, strict=True))
        prompts = build_class_prompts(class_names, ground_truth[0].coarse_labels)
        self.class_embeddings = text_encoder.encode(prompts)

    def embed_text(self, batch: Batch) -> Tensor:
        hashes = (hash_image(batch.sources[index]) for index in batch.sample_indices.tolist())
        return self.class_embeddings[[self.target_by_hash[image_hash] for image_hash in hashes]]
