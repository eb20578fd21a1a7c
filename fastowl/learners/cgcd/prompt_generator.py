"""DMCL's first stage, which generates a text embedding for an unlabeled image (section 3.3)."""

import copy
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl import ops
from fastowl.backbones.backbone import Backbone
from fastowl.backbones.text import TextEncoder
from fastowl.cache.views import Batch
from fastowl.data.samples import ImageSet
from fastowl.learners import checkpoint
from fastowl.learners.cgcd.text_branch import TextBranch
from fastowl.learners.naming import format_class_name
from fastowl.training.config import Schedule
from fastowl.training.parameters import create_linear
from fastowl.training.precision import create_autocast_context
from fastowl.training.trainer import StepContext, Trainer
from fastowl.utils.typing import Group, Label, StateDict

_PROMPT_PREFIX = "a photo of"
_INITIAL_WORD = "something"
_ALIGNMENT_TEMPERATURE = 0.01  # CLIP's value; the paper gives none.

_FILE_PREFIX = "describer"
_GENERATOR_KEYS: checkpoint.KeyMap = {
    **checkpoint.nest_keys("last_block", "last_block", checkpoint.BLOCK_KEYS),
    "token_projection": "to_token",
    "text_encoder": None,
}


class PromptGenerator(nn.Module):
    """Maps an image embedding to a token that replaces the class name in a prompt.

    The token projection and a copy of the last text block are trainable.

    Args:
        text_encoder: CLIP's text encoder.
        conditional: If False, every image gets the same token.
        dtype: The matmul dtype of the frozen text blocks.
        generator: Initializes the token projection.
    """

    def __init__(
        self,
        text_encoder: TextEncoder,
        conditional: bool,
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        token_ids = text_encoder.tokenize([f"{_PROMPT_PREFIX} {_INITIAL_WORD}"])[0][0]
        initial_token, self.eos_token = text_encoder.token_embedding(token_ids[-2:])
        self.prefix_cache = text_encoder.encode_prefix(token_ids[:-2])
        self.conditional = conditional
        self.last_block = copy.deepcopy(text_encoder.blocks[-1])
        self.text_encoder = text_encoder.create_frozen_copy(dtype)
        self.token_scale = float(initial_token.std())
        embed_dim = text_encoder.projection.shape[1]
        self.token_projection = create_linear(embed_dim, len(initial_token), 0.0, generator)
        self.token_projection.bias.data.copy_(initial_token / self.token_scale)
        self.to(text_encoder.projection.device)

    def forward(self, image_embeddings: Tensor) -> Tensor:
        """Map (B, E) image embeddings to (B, E) text embeddings."""
        inputs = F.normalize(image_embeddings, dim=1)
        inputs = (
            inputs * inputs.shape[1] ** 0.5 if self.conditional else torch.zeros_like(inputs[:1])
        )
        tokens = self.token_projection(inputs).float() * self.token_scale
        prompts = torch.stack([tokens, self.eos_token.expand_as(tokens)], dim=1)
        eos_positions = torch.ones(prompts.shape[0], dtype=torch.int64, device=prompts.device)
        text: Tensor = self.text_encoder(prompts, eos_positions, self.prefix_cache, self.last_block)
        return text.expand(image_embeddings.shape[0], -1)


class GeneratedTextBranch(TextBranch):
    """The text branch whose embeddings come from a `PromptGenerator`.

    Args:
        backbone: A CLIP model.
        text_encoder: Its text encoder.
        conditional: Passed to `PromptGenerator`.
        dual_modal: Add `compute_cross_modal_loss` to the training loss.
        schedule: The schedule of `fit`.
        generator: Passed to `PromptGenerator`.
    """

    def __init__(
        self,
        backbone: Backbone,
        text_encoder: TextEncoder,
        *,
        conditional: bool,
        dual_modal: bool,
        schedule: Schedule,
        generator: torch.Generator,
    ) -> None:
        super().__init__(backbone)
        self.text_encoder, self.dual_modal, self.schedule = text_encoder, dual_modal, schedule
        self.prompt_generator = PromptGenerator(
            text_encoder, conditional, backbone.dtype, generator
        )

    def fit(
        self, trainer: Trainer, images: ImageSet, class_names: list[Label], targets: Tensor
    ) -> None:
        class_embeddings = self.text_encoder.encode(
            build_class_prompts(class_names, images.coarse_labels)
        )
        embed_images = trainer.views.memoize_encoder(self._embed_images)

        def compute_loss(batch: Batch, context: StepContext) -> Tensor:
            visual = embed_images(batch)
            text = self.prompt_generator(visual)
            loss = compute_text_loss(
                text, class_embeddings, targets[batch.sample_indices], trainer.group
            )
            if self.dual_modal:
                loss = loss + compute_cross_modal_loss(visual, text, trainer.group)
            return loss

        trainer.train(
            "Learning prompts",
            self.schedule,
            self.prompt_generator,
            compute_loss,
            block_parameters=self.prompt_generator.last_block.parameters(),
        )
        self.prompt_generator.requires_grad_(False)

    def embed_text(self, batch: Batch) -> Tensor:
        image_embeddings = self._embed_images(batch)
        with create_autocast_context(self.backbone):
            text: Tensor = self.prompt_generator(image_embeddings)
        return text

    def state_dict(self) -> StateDict:
        return checkpoint.get_module_state(self.prompt_generator, _GENERATOR_KEYS, _FILE_PREFIX)

    def load_state_dict(self, tensors: StateDict) -> None:
        checkpoint.load_module_state(self.prompt_generator, _GENERATOR_KEYS, _FILE_PREFIX, tensors)

    def hash_weights(self) -> str:
        return checkpoint.hash_module_state(self.prompt_generator, _GENERATOR_KEYS)

    def _embed_images(self, batch: Batch) -> Tensor:
        """Use the pretrained last block, so that the text is constant while its copy trains."""
        last_block = self.backbone.last_block
        return last_block.project_features(last_block(batch.activations))


def build_class_prompts(
    class_names: Sequence[Label], coarse_labels: Mapping[Label, str]
) -> list[str]:
    """Return the paper's target prompt for each class, with its coarse label if it has one."""
    prompts = [
        f"{_PROMPT_PREFIX} {name}"
        + (f", which is a type of {coarse_labels[name]}" if name in coarse_labels else "")
        for name in class_names
    ]
    return [format_class_name(prompt) for prompt in prompts]


def compute_text_loss(
    text: Tensor, class_embeddings: Tensor, targets: Tensor, group: Group = None
) -> Tensor:
    """Compute equations 7 and 8 for generated `text` (B, E) and `class_embeddings` (K, E)."""
    squared_error = 2 * ops.feature_distillation(text, class_embeddings[targets], group=group)
    if len(class_embeddings) == 1:
        return squared_error
    # Equation 7 omits the true class from its denominator, so it equals log(exp(CE) - 1).
    cross_entropies = ops.cosine_cross_entropy(
        text, class_embeddings, targets, 1.0, reduction="none", group=group
    )
    return cross_entropies.expm1().log().mean() + squared_error


def compute_cross_modal_loss(visual: Tensor, text: Tensor, group: Group) -> Tensor:
    """Compute equation 9, which aligns each modality's first view with the other's second.

    `visual` and `text` are (2 B, E): all first views, then all second views.
    """
    (visual1, visual2), (text1, text2) = visual.chunk(2), text.chunk(2)
    visual_to_text, text_to_visual = (
        ops.alignment_loss(queries, keys, _ALIGNMENT_TEMPERATURE, symmetric=False, group=group)
        for queries, keys in ((visual1, text2), (text1, visual2))
    )
    return visual_to_text + text_to_visual
