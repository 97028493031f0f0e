"""Decompose the fused operator that `torch.nn.TransformerEncoderLayer` calls, since torch does not."""

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1
"""A mask of this type has a row for each sequence. The other types broadcast to the scores as they are."""


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    uses_gelu: bool,
    normalises_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Compute `aten._transformer_encoder_layer_fwd`. Its mask hides the keys at which it is not zero."""
    if mask is not None:
        mask = torch.logical_not(mask[:, None, None] if mask_type == _PADDING_MASK else mask)

    def attend(x: Tensor) -> Tensor:
        q, k, v = (
            functional.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
            for weight, bias in zip(qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, mask)
        return functional.linear(attended.transpose(1, 2).flatten(2), projection_weight, projection_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(
            functional.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias
        )

    for block, scale, shift in (
        (attend, first_scale, first_shift),
        (feed_forward, second_scale, second_shift),
    ):
        if normalises_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x.contiguous()
