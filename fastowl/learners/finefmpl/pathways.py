"""FineFMPL's visual and text pathways, at the global and the object level (sections 3.3, 3.4)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl import ops
from fastowl.backbones.text import TextEncoder
from fastowl.learners.checkpoint import KeyMap
from fastowl.learners.naming import format_class_name
from fastowl.training.parameters import create_linear
from fastowl.utils.typing import Label

_TEXT_TEMPERATURE = 0.01
_VISUAL_TEMPERATURE = 0.03
_DROPOUT_PROBABILITY = 0.5
_CLASS_TOKEN_INIT_STD = 0.02

LEVEL_HEAD_KEYS: KeyMap = {
    "adapter": "adapter",
    "cross_level_in": "mutual_in",
    "cross_level_out": "mutual_out",
    "token_projection": "to_token",
    "class_tokens": "tokens",
}


class LevelHead(nn.Module):
    """The layers of one level, and its learned token for each class.

    Args:
        embed_dim: E, the dimension of CLIP's joint space.
        token_dim: T, the dimension of a text token.
        generator: Initializes the layers.
    """

    def __init__(self, embed_dim: int, token_dim: int, generator: torch.Generator) -> None:
        super().__init__()

        def create_layer(in_features: int, out_features: int) -> nn.Linear:
            return create_linear(in_features, out_features, (3 * in_features) ** -0.5, generator)

        self.adapter = create_layer(embed_dim, embed_dim)
        self.cross_level_in = create_layer(2 * embed_dim, embed_dim)
        self.cross_level_out = create_layer(embed_dim, embed_dim)
        self.token_projection = nn.Sequential(
            create_layer(embed_dim, 2 * embed_dim),
            nn.ReLU(),
            create_layer(2 * embed_dim, token_dim),
        )
        self.class_tokens = nn.Parameter(torch.empty(0, token_dim))

    def add_classes(self, class_count: int, generator: torch.Generator) -> None:
        """Append random class tokens until there are `class_count`."""
        tokens = self.class_tokens.detach()
        noise = torch.randn(class_count - len(tokens), tokens.shape[1], generator=generator)
        new_tokens = (_CLASS_TOKEN_INIT_STD * noise).to(tokens)
        self.class_tokens = nn.Parameter(torch.cat([tokens, new_tokens]))

    def adapt_features(self, features: Tensor) -> Tensor:
        """Apply the visual pathway's residual adapter to features or prototypes (N, E)."""
        features = F.normalize(features, dim=1)
        return features + F.normalize(F.leaky_relu(self.adapter(features), 0.2).float(), dim=1)

    def compute_context_tokens(
        self, prototypes: Tensor, level_index: int, dropout_generator: torch.Generator | None
    ) -> Tensor:
        """Compute each class's learned prompt token.

        Args:
            prototypes: (K, 2, E) L2-normalized visual prototypes of both levels.
            level_index: This head's level.
            dropout_generator: Draws the dropout mask; None disables dropout.

        Returns:
            (K, T) tokens.
        """
        level_prototypes = prototypes[:, level_index]
        hidden = self.cross_level_in(prototypes.flatten(1))
        if dropout_generator is not None:
            mask = torch.rand(hidden.shape, generator=dropout_generator) >= _DROPOUT_PROBABILITY
            hidden = hidden * mask.to(hidden) / (1 - _DROPOUT_PROBABILITY)
        cross_level = self.cross_level_out(hidden)
        gated = torch.sigmoid(cross_level * level_prototypes) * level_prototypes + cross_level
        context_tokens: Tensor = self.token_projection(gated)
        return context_tokens + self.class_tokens


def compute_text_logits(features: Tensor, text_prototypes: Tensor) -> Tensor:
    """Return the text pathway's logits (B, K) for `features` (B, E)."""
    with torch.autocast(features.device.type, enabled=False):
        return ops.cosine_logits(features, text_prototypes, _TEXT_TEMPERATURE)


def compute_visual_logits(adapted_features: Tensor, adapted_prototypes: Tensor) -> Tensor:
    """Return the visual pathway's logits (B, K) for `adapted_features` (B, E)."""
    with torch.autocast(adapted_features.device.type, enabled=False):
        cosines = ops.cosine_logits(adapted_features, adapted_prototypes, 1.0)
    return (cosines - 1).exp() / _VISUAL_TEMPERATURE


def tokenize_class_prompts(text_encoder: TextEncoder, class_names: Sequence[Label]) -> Tensor:
    """Return token ids (K, context length), with a placeholder after each start token."""
    prompts = [f"x {format_class_name(name)}." for name in class_names]
    return text_encoder.tokenizer(prompts).to(text_encoder.projection.device)


class PromptEncoder:
    """Encodes prompts whose first word is a learned token. The start token is encoded once.

    Args:
        text_encoder: CLIP's text encoder.
        token_ids: The result of `tokenize_class_prompts` for K classes.
    """

    def __init__(self, text_encoder: TextEncoder, token_ids: Tensor) -> None:
        self.text_encoder = text_encoder
        self.eos_positions = token_ids.argmax(1) - 1
        self.prefix_cache = text_encoder.encode_prefix(token_ids[0, :1])
        name_ids = token_ids[:, 2 : int(self.eos_positions.max()) + 2]
        self.name_tokens = text_encoder.token_embedding(name_ids)

    def __call__(self, context_tokens: Tensor) -> Tensor:
        """Map `context_tokens` (K, L, T) of L levels to text features (K, L, E)."""
        class_count, level_count = context_tokens.shape[:2]
        name_tokens = self.name_tokens[:, None].expand(-1, level_count, -1, -1)
        tokens = torch.cat([context_tokens[:, :, None].float(), name_tokens], dim=2).flatten(0, 1)
        eos_positions = self.eos_positions.repeat_interleave(level_count)
        text: Tensor = self.text_encoder(tokens, eos_positions, self.prefix_cache)
        return text.float().view(class_count, level_count, -1)
