"""Rules for matrix products, attention, convolutions and pools.

torch folds a batch into a matrix's rows before it multiplies. These rules undo that, so that the passes see
a product beside the bias, the activation and the residual that follow it.
"""

import math
from collections.abc import Sequence
from typing import Any

from opdock import ops
from opdock.graph.ir.building import apply, cast, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.own_operators import view
from opdock.graph.sizes.dims import are_always_equal
from opdock.operators.operator import Operator
from opdock.ops.windows import Window
from opdock.opset.lowering.shapes import expanded
from opdock.opset.lowering.transposed_convolutions import transposed_convolution
from opdock.opset.lowering.windows import convolved, pooled
from opdock.plugin import UnsupportedError
from opdock.torch.lowering.calls import Call, Rule, aten, operand

Sizes = Sequence[int]


def _before_folding(x: Value, kept_axes: int) -> Value:
    """Return the tensor of which `x` is a view with its leading axes merged, or else `x`."""
    source: Value = x.inputs[0] if x.op is view else x
    is_folded = source.rank > x.rank and are_always_equal(source.shape[-kept_axes:], x.shape[-kept_axes:])
    return source if is_folded else x


def _product(a: Value, b: Value, bias: Value | None = None) -> Value:
    return reshape(apply(ops.matmul, _before_folding(a, 1), b, bias), (a.shape[0], b.shape[1]))


def _addmm(call: Call, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if alpha == beta == 1 and are_always_equal(c.shape, b.shape[1:]):
        return _product(a, b, c)
    return _scaled_sum(_product(widen(a), widen(b)), widen(c), alpha, beta)


def _baddbmm(call: Call, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    return _scaled_sum(_batched_product(call, widen(a), widen(b)), widen(c), alpha, beta)


def _scaled_sum(product: Value, c: Value, alpha: float, beta: float) -> Value:
    scaled, added = (
        x if factor == 1 else apply(ops.mul, x, operand(factor, x.dtype))
        for x, factor in ((product, alpha), (c, beta))
    )
    return apply(ops.add, scaled, added) if beta else scaled  # a NaN in `c` must not reach the result then


def _batched_product(call: Call, a: Value, b: Value) -> Value:
    shape = (*a.shape[:2], b.shape[2])
    left, right = _before_folding(a, 2), _before_folding(b, 2)
    shared = right.inputs[0] if right.op is ops.expand else None
    if shared and are_always_equal(shared.shape[-2:], b.shape[1:]) and math.prod(shared.shape[:-2]) == 1:
        # torch has repeated one matrix for each of the batch.
        return reshape(apply(ops.matmul, left, reshape(shared, b.shape[1:])), shape)
    if left.rank != right.rank or not are_always_equal(left.shape[:-2], right.shape[:-2]):
        batch = max(left, right, key=lambda x: x.rank).shape[:-2]
        left, right = (reshape(x, (*batch, *x.shape[1:])) for x in (a, b))
    return reshape(apply(ops.matmul, left, right), shape)


def _attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    if dropout:
        raise UnsupportedError("it has dropout")
    mask = attn_mask and expanded(attn_mask, [k.shape[2]])
    if mask and mask.dtype != q.dtype:  # beside narrow queries, it may be float32
        q, k, v = map(widen, (q, k, v))
    return [apply(ops.attention, q, k, v, mask and cast(mask, q.dtype), scale=scale, causal=is_causal), None]


def _for_each_axis(rank: int, *lists: Sizes | int) -> list[tuple[int, ...]]:
    """Return lists that torch lets have a single item, with an item for each axis of an image."""
    given = [(each,) if isinstance(each, int) else tuple(each) for each in lists]
    return [each * rank if len(each) == 1 else each for each in given]


def _convolution(call: Call, x: Value, w: Value, bias: Value | None, *geometry: Any) -> Value:
    *lists, is_transposed, output_padding, groups = geometry
    strides, pads, dilations, extra = _for_each_axis(w.rank - 2, *lists, output_padding)
    if not is_transposed:
        return convolved(x, w, bias, Window(w.shape[2:], strides, pads * 2, dilations), groups)
    after = (pad - more for pad, more in zip(pads, extra, strict=True))
    return transposed_convolution(
        x, w, bias, Window(w.shape[2:], strides, (*pads, *after), dilations), groups
    )


def _pool(op: Operator, rank: int, x: Value, lists: Sequence[Any], ceil_mode: bool, **attrs: Any) -> Value:
    size, strides, pads, dilations = _for_each_axis(rank, *lists)
    batched = reshape(x, (1,) * (rank + 2 - x.rank) + x.shape)
    y = pooled(op, batched, Window(size, strides or size, pads * 2, dilations, ceil_mode), **attrs)
    return reshape(y, y.shape[-x.rank :])


def _max_pool(rank: int) -> Rule:
    def rule(
        call: Call,
        x: Value,
        size: Sizes,
        strides: Sizes = (),
        pads: Any = 0,
        dilations: Any = 1,
        ceil: bool = False,
    ) -> list[Value | None]:
        return [_pool(ops.max_pool2d, rank, x, (size, strides, pads, dilations), ceil), None]

    return rule


def _average_pool(rank: int) -> Rule:
    def rule(
        call: Call,
        x: Value,
        size: Sizes,
        strides: Sizes = (),
        pads: Any = 0,
        ceil: bool = False,
        count_pads: bool = True,
        divisor: int | None = None,
    ) -> Value:
        if divisor is not None:
            raise UnsupportedError("it has a divisor_override")
        wide = widen(x) if rank > 2 else x  # several passes must not round in between
        return _pool(ops.avg_pool2d, rank, wide, (size, strides, pads, 1), ceil, count_pads=count_pads)

    return rule


def _adaptive_max_pool(call: Call, x: Value, size: Sizes) -> list[Value | None]:
    if [*size] != [1, 1]:
        raise UnsupportedError("its result has more than one pixel")
    return [apply(ops.reduce_max, x, axes=(-2, -1), keepdims=True), None]


RULES: dict[Any, Rule] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.addmm.default: _addmm,
    aten.avg_pool2d.default: _average_pool(2),
    aten.avg_pool3d.default: _average_pool(3),
    aten.baddbmm.default: _baddbmm,
    aten.bmm.default: _batched_product,
    aten.convolution.default: _convolution,
    aten.max_pool2d_with_indices.default: _max_pool(2),
    aten.max_pool3d_with_indices.default: _max_pool(3),
    aten.mm.default: lambda call, a, b: _product(a, b),
}
