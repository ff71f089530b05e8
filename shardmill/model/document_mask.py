"""The attention mask that keeps apart the documents that are packed into one row."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

_TILE = 128  # FlexAttention divides the mask into square tiles of this size


def document_mask(positions: Tensor, flex: bool) -> Tensor | BlockMask:
    """Return a causal mask in which each token attends only to its own document.

    `positions`, (B, T), gives each token's position in its document. With `flex`, the mask is for
    FlexAttention, which skips fully masked tiles, but must be compiled and cannot train on a CPU.
    """
    if flex:
        return _flex_mask(positions)
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance <= positions[:, None, :, None])


def _flex_mask(positions: Tensor) -> BlockMask:
    """Build FlexAttention's mask from the first and last query of each tile.

    torch's `create_block_mask` would evaluate every pair of query and key.
    """

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= positions[row, query])

    length = positions.shape[1]
    # The first key that each query sees. Along a row, this never decreases.
    first_keys = torch.arange(length, device=positions.device) - positions
    first_keys = F.pad(first_keys, (0, -length % _TILE), value=length)
    first_keys = first_keys.unflatten(1, (1, -1, _TILE))  # (B, 1, tiles, queries in a tile)
    starts = torch.arange(0, length, _TILE, device=positions.device)
    any_visible = (starts <= starts[:, None]) & (starts + _TILE > first_keys[..., :1])
    all_visible = (starts < starts[:, None]) & (starts >= first_keys[..., -1:])

    partial_counts, partial_indices = _list_tiles(any_visible & ~all_visible)
    full_counts, full_indices = _list_tiles(all_visible)
    return BlockMask.from_kv_blocks(
        partial_counts,
        partial_indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=_TILE,
        mask_mod=is_visible,
        seq_lengths=(length, length),
    )


def _list_tiles(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many tiles each row has chosen, and all tiles' indices with the chosen first."""
    chosen_first = is_chosen.int().argsort(dim=-1, descending=True, stable=True)
    return is_chosen.sum(dim=-1, dtype=torch.int32), chosen_first.int()
