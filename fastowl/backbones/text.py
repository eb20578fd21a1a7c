"""CLIP's text encoder, without computation on padding or on a repeated prefix."""

import copy
from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastowl.backbones.layers.block import Activation, Block, compute_attention

_SENTENCES_PER_BATCH = 256


class KeyValueCache(NamedTuple):
    """One block's keys and values for a prefix of P tokens, each (1, H, P, D / H)."""

    keys: Tensor
    values: Tensor


class PrefixCache(NamedTuple):
    """The state of the tokens that every prompt starts with.

    Attributes:
        key_values: One cache for each block but the last, which a learner may replace.
        last_block_input: (1, P, D).
    """

    key_values: list[KeyValueCache]
    last_block_input: Tensor


class TextEncoder(nn.Module):
    """A causal text encoder. Dropping padding and caching a shared prefix are both exact."""

    position_embedding: Tensor
    projection: Tensor

    def __init__(
        self,
        *,
        tokenizer: Callable[[list[str]], Tensor],
        token_embedding: nn.Embedding,
        position_embedding: Tensor,
        blocks: Sequence[Block],
        final_norm: nn.LayerNorm,
        projection: Tensor,
    ) -> None:
        super().__init__()
        self.tokenizer, self.token_embedding, self.final_norm = (
            tokenizer,
            token_embedding,
            final_norm,
        )
        self.register_buffer("position_embedding", position_embedding)
        self.register_buffer("projection", projection)
        self.layers = nn.ModuleList(blocks)

    @property
    def blocks(self) -> list[Block]:
        """The transformer blocks, in order."""
        return cast(list[Block], list(self.layers))

    def create_frozen_copy(self, dtype: torch.dtype) -> "TextEncoder":
        """Return a copy whose blocks are frozen and multiply in `dtype`."""
        return self._replace_blocks(
            [x.create_frozen_copy(self.position_embedding.device, dtype) for x in self.blocks]
        )

    def replace_activation(self, activation: Activation) -> "TextEncoder":
        """Return a copy whose blocks share these parameters and apply `activation`."""
        return self._replace_blocks([x.replace_activation(activation) for x in self.blocks])

    def tokenize(self, sentences: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Tokenize N sentences.

        Returns:
            Token ids (N, T), truncated after the last end token, and each end token's index (N,).
        """
        token_ids = self.tokenizer(list(sentences))
        eos_positions = token_ids.argmax(dim=1)
        device = self.position_embedding.device
        return token_ids[:, : int(eos_positions.max()) + 1].to(device), eos_positions.to(device)

    def encode(self, sentences: Sequence[str]) -> Tensor:
        """Return the (N, E) embeddings of N sentences, equal to open_clip's `encode_text`."""
        embeddings = []
        for batch in batched(sentences, _SENTENCES_PER_BATCH):
            token_ids, eos_positions = self.tokenize(batch)
            common_length = int((token_ids == token_ids[0]).all(dim=0).cumprod(dim=0).sum())
            # The shortest sentence's end token must stay outside the prefix.
            prefix_length = min(common_length, int(eos_positions.min()))
            prefix_cache = self.encode_prefix(token_ids[0, :prefix_length])
            tokens = self.token_embedding(token_ids[:, prefix_length:])
            embeddings.append(self(tokens, eos_positions - prefix_length, prefix_cache))
        return torch.cat(embeddings)

    def encode_prefix(self, token_ids: Tensor) -> PrefixCache:
        """Run the prefix `token_ids` (P,) once, for any number of calls to `forward`."""
        x = (self.token_embedding(token_ids) + self.position_embedding[: len(token_ids)])[None]
        key_values = []
        for block in self.blocks[:-1]:
            queries, keys, values = block.split_heads(block.project_qkv(x))
            key_values.append(KeyValueCache(keys, values))
            x = block.apply_output_layers(x, _compute_causal_attention(queries, keys, values))
        return PrefixCache(key_values, x)

    def forward(
        self,
        tokens: Tensor,
        eos_positions: Tensor,
        prefix_cache: PrefixCache,
        last_block: Block | None = None,
    ) -> Tensor:
        """Encode prompts that follow a shared prefix.

        Args:
            tokens: (B, T, D), the token embeddings after the prefix.
            eos_positions: (B,), the index of each end token within `tokens`.
            prefix_cache: The result of `encode_prefix`.
            last_block: A replacement for the last block, such as a copy that is being trained.

        Returns:
            (B, E) text embeddings.
        """
        key_values, prefix_tokens = prefix_cache
        prefix_length = prefix_tokens.shape[1]
        batch_size, length, _ = tokens.shape
        # Only attention runs on padded sequences. All other layers run on the packed tokens.
        is_token = torch.arange(length, device=eos_positions.device) <= eos_positions[:, None]
        if torch.compiler.is_exporting():
            # The padding stays, so that no shape depends on a value.
            token_indices = torch.arange(batch_size * length)
            eos_indices = torch.arange(batch_size) * length + eos_positions
        else:
            token_indices = is_token.flatten().nonzero()[:, 0]
            eos_indices = (eos_positions + 1).cumsum(0) - 1
        x = tokens + self.position_embedding[prefix_length : prefix_length + length]
        x = x.flatten(0, 1).index_select(0, token_indices)
        last_block = last_block or self.blocks[-1]
        _, keys, values = last_block.split_heads(last_block.project_qkv(prefix_tokens))
        key_values = [*key_values, KeyValueCache(keys, values)]
        for block, cache in zip([*self.blocks[:-1], last_block], key_values, strict=True):
            qkv = block.project_qkv(x)
            padded_qkv = qkv.new_zeros(batch_size * length, qkv.shape[1])
            padded_qkv.index_copy_(0, token_indices, qkv)
            queries, keys, values = block.split_heads(padded_qkv.view(batch_size, length, -1))
            keys = torch.cat([cache.keys.expand(batch_size, -1, -1, -1), keys], dim=2)
            values = torch.cat([cache.values.expand(batch_size, -1, -1, -1), values], dim=2)
            if block is last_block:
                x, token_indices = x[eos_indices], token_indices[eos_indices]
            attention_output = _compute_causal_attention(queries, keys, values).flatten(0, 1)
            x = block.apply_output_layers(x, attention_output.index_select(0, token_indices))
        embeddings: Tensor = self.final_norm(x) @ self.projection
        return embeddings

    def _replace_blocks(self, blocks: list[Block]) -> "TextEncoder":
        memo = {
            id(self.token_embedding): self.token_embedding,
            id(self.layers): nn.ModuleList(blocks),
        }
        return copy.deepcopy(self, memo)


def _compute_causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Apply causal attention, with the queries aligned to the last positions of the keys."""
    query_count, key_count = queries.shape[2], keys.shape[2]
    mask = torch.ones(query_count, key_count, dtype=torch.bool, device=keys.device)
    return compute_attention(queries, keys, values, mask.tril(key_count - query_count))
