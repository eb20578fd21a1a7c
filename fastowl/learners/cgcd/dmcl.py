"""DMCL: Base-CGCD on image embeddings fused with generated text embeddings (section 3.3)."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from fastowl.backbones.backbone import Backbone
from fastowl.learners.cgcd.base_cgcd import BaseCGCD
from fastowl.learners.cgcd.fusion import FUSION_FACTORIES
from fastowl.learners.cgcd.model import CGCDModel
from fastowl.learners.cgcd.prompt_generator import GeneratedTextBranch
from fastowl.learners.cgcd.text_branch import TextBranch
from fastowl.training.config import Schedule
from fastowl.utils.typing import PathLike


@dataclass(eq=False)
class DMCL(BaseCGCD):
    """Base-CGCD with a generated prompt for each image. See `BaseCGCD` for other settings.

    Args:
        prompting: The schedule of stage 1. Its `block_rate` applies to the last text block.
        fusion: How image and text embeddings are combined (table 4).
        prompt: A token per image, one token for all images, or no text (table 5).
        dual_modal: Include the cross-modal loss, equation 9, in stage 1.
    """

    architecture_settings: ClassVar[tuple[str, ...]] = (
        *BaseCGCD.architecture_settings,
        "fusion",
        "prompt",
    )

    backbone: Backbone | PathLike = "clip-vit-b16"
    _: KW_ONLY
    prompting: Schedule = Schedule(epochs=2, rate=1e-3, block_rate=1e-5, optimiser="adamw")
    fusion: Literal["cross-attention", "average", "adaptive", "concatenation"] = "cross-attention"
    prompt: Literal["conditional", "fixed", "none"] = "conditional"
    dual_modal: bool = True

    @classmethod
    def _get_paper_settings(cls) -> dict[str, Any]:
        return {**super()._get_paper_settings(), "prompting": replace(cls.prompting, epochs=100)}

    def _create_text_branch(self, generator: torch.Generator) -> TextBranch | None:
        if self.prompt == "none":
            return None
        return GeneratedTextBranch(
            self.loaded_backbone,
            self.pipeline.load_text_encoder(),
            conditional=self.prompt == "conditional",
            dual_modal=self.dual_modal,
            schedule=self.prompting,
            generator=generator,
        )

    def _create_model(
        self, generator: torch.Generator, fusion: nn.Module | None = None
    ) -> CGCDModel:
        if self.prompt != "none":
            fusion = FUSION_FACTORIES[self.fusion](self.loaded_backbone.last_block.embed_dim)
        return super()._create_model(generator, fusion)

    def _count_labeled_epochs(self) -> int:
        return self.fitting.epochs + self.prompting.epochs
