"""Each of ATen's operators that has a rule, on drawn arguments, against eager torch."""

import math

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import opdock as od
from opdock.torch.lowering.table import RULES

pytestmark = pytest.mark.extras

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int64, torch.int32, torch.int8, torch.uint8
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, torch.bool)
ANY = (*NUMBERS, torch.bool)
SPECIAL = 0.0, -0.0, 0.5, -2.5, 30.0, -30.0, math.inf, -math.inf, math.nan
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Draw:
    """Draws the parts of one call."""

    def __init__(self, data):
        self._data = data
        self._random = torch.Generator().manual_seed(self.int(0, 999))

    def int(self, least, most):
        return self._data.draw(st.integers(least, most))

    def one_of(self, *choices):
        return self._data.draw(st.sampled_from(choices))

    def bool(self):
        return self.one_of(False, True)

    def ints(self, count, least, most):
        return [self.int(least, most) for _ in range(count)]

    def shape(self, least_rank=0, most_rank=4, least_size=0):
        return [
            max(self.one_of(3, 2, 5, 1, 17, 4, 1, 0), least_size)
            for _ in range(self.int(least_rank, most_rank))
        ]

    def broadcasting_to(self, shape):
        return [self.one_of(size, 1) for size in shape[self.int(0, len(shape)) :]]

    def order(self, count):
        return self._data.draw(st.permutations(range(count)))

    def dim(self, x):
        return self.int(-max(x.ndim, 1), max(x.ndim, 1) - 1)

    def dims(self, x):
        return [axis - x.ndim * self.bool() for axis in self.order(x.ndim)[: self.int(0, x.ndim)]]

    def tensor(self, dtypes=ANY, shape=None, is_plain=False):
        """Return a tensor in any order of memory. Unless it `is_plain`, floats may be infinite or NaN."""
        dtype = self.one_of(*dtypes) if isinstance(dtypes, tuple) else dtypes
        shape = self.shape() if shape is None else shape
        order = self.order(len(shape))
        x = torch.randn([shape[axis] for axis in order], generator=self._random, dtype=torch.float64)
        if not dtype.is_floating_point:
            x = (x * 4).long() if dtype != torch.bool else x > 0
        elif not is_plain and self.bool():
            special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), x.shape, generator=self._random)]
            x = torch.where(x > 0.7, special, x)
        return x.to(dtype).permute([order.index(axis) for axis in range(len(shape))])

    def plain(self, dtypes, shape):
        return self.tensor(dtypes, shape, is_plain=True)

    def filled(self, dtypes=ANY, least_rank=1, is_plain=False):
        return self.tensor(dtypes, self.shape(least_rank, least_size=1), is_plain)

    def indices(self, shape, extent, least=0):
        return torch.randint(least, extent, shape, generator=self._random)

    def number(self):
        return self.one_of(2, 3, 0.5, -0.5, 1.25, 1, True)

    def pair(self, dtypes=ANY):
        shape = self.shape()
        return self.tensor(dtypes, self.broadcasting_to(shape)), self.tensor(
            dtypes, self.broadcasting_to(shape)
        )


def with_dim(x, draw, *rest):
    return x, draw.dim(x), *rest


def remainder(draw):
    x = draw.plain(NUMBERS, None)
    return x, draw.one_of(3, 2, -3 if x.dtype != torch.uint8 else 5)


def by_position(draw):
    x = draw.filled()
    dim = draw.dim(x)
    return x, dim, x.shape[dim]


def sliced(draw):
    x, dim, size = by_position(draw)
    return x, dim, draw.one_of(None, 0, 1, -2, size), draw.one_of(None, 2, -1, 99, 2**63 - 1), draw.int(1, 3)


def slice_scatter(draw):
    x, *bounds = sliced(draw)
    return x, draw.tensor(x.dtype, torch.ops.aten.slice(x, *bounds).shape), *bounds


def select(draw):
    x, dim, size = by_position(draw)
    return x, dim, draw.int(-size, size - 1)


def split(draw):
    x, dim, size = by_position(draw)
    return x, [first := draw.int(0, size), size - first], dim


def cat(draw):
    x, dim, _ = by_position(draw)
    shapes = [[draw.int(0, 3) if axis == dim % x.ndim else n for axis, n in enumerate(x.shape)] for _ in "ab"]
    return [x, *(draw.tensor(ANY, shape) for shape in shapes), *[torch.empty(0)] * draw.bool()], dim


def gathered(draw, dtypes=ANY):
    x = draw.filled(dtypes, is_plain=True)
    dim = draw.dim(x)
    return x, dim, draw.indices([draw.int(1, size) for size in x.shape], x.shape[dim])


def scattered(draw, dtypes=ANY):
    x, dim, indices = gathered(draw, dtypes)
    return x, dim, indices.argsort(dim), draw.plain(x.dtype, x.shape)


def indexed(draw):
    """No index is a scalar, beside which torch's compiler infers a wrong shape."""
    x, shape = draw.filled(), draw.shape(1, 2, 1)
    chosen = sorted(draw.order(x.ndim)[: draw.int(1, x.ndim)])
    grid = {axis: [3 if other == axis else 1 for other in chosen] for axis in chosen} if draw.bool() else {}
    return x, [
        draw.indices(grid.get(axis) or draw.broadcasting_to(shape) or [1], size, -size)
        if axis in chosen
        else None
        for axis, size in enumerate(x.shape[: chosen[-1] + 1])
    ]


def index_put(draw):
    x, indices = indexed(draw)
    if draw.int(0, 3) == 0:
        return x, [draw.tensor(torch.bool, x.shape[: draw.int(1, x.ndim)])], draw.tensor(x.dtype, [])
    if x.dtype not in (torch.float32, torch.float64, torch.int64):  # narrow sums depend on their order
        return x, indices, draw.tensor(x.dtype, [])
    return (
        x,
        indices,
        draw.tensor(x.dtype, draw.broadcasting_to(torch.ops.aten.index(x, indices).shape)),
        True,
    )


def top_k(draw):
    shape = draw.shape(1, 3, 1)
    x = torch.randperm(math.prod(shape)).reshape(shape).to(draw.one_of(torch.float32, torch.int64))
    return x, draw.int(0, shape[dim := draw.dim(x)]), dim, draw.bool()


def variance(draw):
    x = draw.filled(FLOATS, is_plain=True)
    options = {"correction": draw.one_of(None, 0, 0.5), "keepdim": draw.bool()}
    dims = draw.dims(x) or None
    assume(x.numel() > x.sum(dims).numel())
    return x, dims, options


def channels(draw, count=None):
    x = draw.plain(FLOATS, [draw.int(1, 3), count or draw.int(1, 5), *draw.shape(1, 2, 2)]).contiguous()
    return x, *(draw.one_of(None, draw.plain(x.dtype, x.shape[1:2])) for _ in "ab")


def batch_norm(draw):
    x, scale, bias = channels(draw)
    return (
        x,
        scale,
        bias,
        draw.plain(x.dtype, x.shape[1:2]),
        draw.plain(x.dtype, x.shape[1:2]).abs(),
        0.1,
        0.1,
    )


def group_norm(draw):
    x, scale, bias = channels(draw, 6)
    return x, scale, bias, len(x), 6, x[0, 0].numel(), draw.one_of(1, 2, 3), 0.1


def layer_norm(draw):
    x = draw.filled(FLOATS, is_plain=True)
    row = x.shape[draw.int(0, x.ndim - 1) :]
    return x, row, *(draw.one_of(None, draw.plain(x.dtype, row)) for _ in "ab"), 0.1


def factors(draw, *batch):
    rows, depth, columns = draw.shape(3, 3)
    dtype = draw.one_of(*FLOATS, torch.int64)
    return draw.plain(dtype, [*batch, rows, depth]), draw.plain(dtype, [*batch, depth, columns])


def addmm(draw, *batch):
    a, b = factors(draw, *batch)
    c = draw.plain(a.dtype, draw.broadcasting_to([*a.shape[:-1], b.shape[-1]]))
    return c, a, b, {"alpha": draw.one_of(1, 2), "beta": draw.one_of(1, 0, -3)}


def attention(draw):
    batch, shared, group, queries, keys = draw.ints(5, 1, 3)
    dtype, is_causal = draw.one_of(*FLOATS), draw.bool()
    q, k, v = (
        draw.plain(dtype, [batch, heads, rows, 8]).contiguous()
        for heads, rows in ((shared * group, queries), (shared, keys), (shared, keys))
    )
    mask = draw.plain(dtype, [draw.one_of(1, batch), 1, draw.one_of(1, queries), draw.one_of(keys, 1)])
    mask = None if is_causal else draw.one_of(None, mask, mask.masked_fill(mask < 0, -math.inf))
    return q, k, v, 0.0, is_causal, {"attn_mask": mask, "scale": draw.one_of(None, 0.5)}


def convolution(draw):
    rank, groups, is_transposed = draw.one_of(2, 1, 3), draw.int(1, 2), draw.bool()
    x = draw.plain(FLOATS[:2], [draw.int(1, 2), 2 * groups, *draw.ints(rank, 5, 8)])
    w = draw.plain(
        x.dtype, [*((2 * groups, 3) if is_transposed else (3 * groups, 2)), *draw.ints(rank, 1, 3)]
    )
    strides, pads, dilations = draw.ints(rank, 1, 3), draw.ints(rank, 0, 2), draw.ints(rank, 1, 2)
    extra = [draw.int(0, stride - 1) * is_transposed for stride in strides]
    bias = draw.one_of(None, draw.plain(x.dtype, [3 * groups]))
    return x, w, bias, strides, pads, dilations, is_transposed, extra, groups


def pool(draw, rank):
    x = draw.plain(FLOATS[:2], [*draw.ints(draw.int(1, 2), 1, 3), *draw.ints(rank, 5, 8)])
    size = draw.ints(draw.one_of(rank, 1), 1, 3)
    return x, size, draw.one_of([], draw.ints(rank, 1, 3)), [draw.int(0, each // 2) for each in size]


def arange(draw):
    start, step = draw.one_of(0, 3, -2, 0.5), draw.one_of(1, 2, -1, 0.25)
    return (
        start,
        start + step * draw.int(0, 9) + (step > 1),
        step,
        {"dtype": draw.one_of(None, torch.float64)},
    )


def each(names, case):
    return dict.fromkeys(names.split(), case)


def forms(names, *overloads):
    return " ".join(f"{name}.{overload}" for name in names.split() for overload in overloads)


CASES = {
    **each(
        "abs ceil floor round trunc neg relu sign clone alias lift_fresh_copy", lambda d: (d.tensor(NUMBERS),)
    ),
    **each(
        "cos sin erf exp expm1 log log1p log2 log10 reciprocal rsqrt sqrt sigmoid tanh "
        "isinf isnan logical_not",
        lambda d: (d.tensor(),),
    ),
    **each("silu hardswish hardsigmoid", lambda d: (d.tensor(FLOATS),)),
    **each(forms("mul div true_divide eq ne lt le gt ge", "Tensor"), Draw.pair),
    **each("maximum minimum logical_and logical_or logical_xor", Draw.pair),
    **each(forms("mul div true_divide eq ne lt le gt ge add", "Scalar"), lambda d: (d.tensor(), d.number())),
    **each("add.Tensor sub.Tensor", lambda d: (*d.pair(NUMBERS), {"alpha": d.one_of(1, 2)})),
    **each(forms("bitwise_and bitwise_or bitwise_xor", "Tensor"), lambda d: d.pair(BITS)),
    **each(
        forms("bitwise_and bitwise_or bitwise_xor", "Scalar"), lambda d: (d.tensor(BITS), d.one_of(5, True))
    ),
    **each("remainder.Scalar fmod.Scalar", remainder),
    **each("remainder.Tensor fmod.Tensor pow.Tensor_Tensor", lambda d: d.pair(FLOATS[:2])),
    "sub.Scalar": lambda d: (d.tensor(NUMBERS), d.one_of(2, 0.5), d.one_of(1, 3)),
    "div.Tensor_mode": lambda d: (
        x := d.tensor((*FLOATS[:2], *INTEGERS[:3])),
        d.one_of(3, -3, 1, *[0.1, 0.0, d.tensor(x.dtype, x.shape)] * x.is_floating_point()),
        {"rounding_mode": d.one_of("floor", "trunc", None)},
    ),
    "pow.Tensor_Scalar": lambda d: (d.tensor((*FLOATS[:2], *INTEGERS)), d.one_of(2, 3, 0.5, -0.5, 0, 1.5)),
    "pow.Scalar": lambda d: (d.one_of(2.0, 10000), d.tensor(FLOATS[:2])),
    "bitwise_not": lambda d: (d.tensor(BITS),),
    "clamp": lambda d: (d.tensor(NUMBERS), *d.one_of((0, None), (None, 1.5), (1, 3), (2, 1))),
    "clamp.Tensor": lambda d: (*d.pair(NUMBERS), d.one_of(None, d.tensor(NUMBERS, []))),
    "hardtanh": lambda d: (d.tensor(FLOATS), *d.one_of((), (0, 6))),
    "elu": lambda d: (d.tensor(FLOATS), d.one_of(1, 0.5), d.one_of(1, 1.5), d.one_of(1, 2.0)),
    "gelu": lambda d: (d.plain(FLOATS, None), {"approximate": d.one_of("none", "tanh")}),
    "leaky_relu": lambda d: (d.tensor(FLOATS), *d.one_of((), (0.2,))),
    "softplus": lambda d: (d.tensor(FLOATS), *d.one_of((), (2, 1))),
    "where.self": lambda d: (d.tensor(torch.bool, d.broadcasting_to((x := d.pair())[0].shape)), *x),
    "_to_copy": lambda d: (d.plain((torch.float32, *INTEGERS), None).abs(), {"dtype": d.one_of(*ANY)}),
    "convert_element_type": lambda d: (d.tensor(), d.one_of(*FLOATS, torch.bool)),
    "arange.start_step": arange,
    "cat": cat,
    "constant_pad_nd": lambda d: (
        x := d.filled(NUMBERS),
        d.ints(2 * d.int(1, x.ndim), -1, 2),
        d.one_of(0, 7),
    ),
    "copy": lambda d: (x := d.tensor(FLOATS), d.tensor(ANY, d.broadcasting_to(x.shape))),
    "empty.memory_format": lambda d: ([0, *d.shape()],),
    "empty_permuted": lambda d: ([0, 3], d.order(2)),
    "adaptive_max_pool2d": lambda d: (d.tensor(FLOATS, d.shape(3, 4, 1)), [1, 1]),
    "expand": lambda d: (x := d.tensor(), [2, *(d.one_of(-1, 3 if n == 1 else n) for n in x.shape)]),
    "flip": lambda d: (x := d.tensor(), d.dims(x)),
    "full": lambda d: (d.shape(), d.number(), {"dtype": d.one_of(None, *FLOATS)}),
    "full_like": lambda d: (d.tensor(), d.one_of(0, 1, 3)),
    "permute": lambda d: (x := d.tensor(), d.order(x.ndim)),
    "repeat": lambda d: (x := d.tensor(ANY, d.shape(0, 3)), d.ints(x.ndim + d.bool(), 0, 2)),
    "scalar_tensor": lambda d: (d.number(), {"dtype": d.one_of(*FLOATS)}),
    "select.int": select,
    "slice.Tensor": sliced,
    "slice_scatter": slice_scatter,
    "split_with_sizes": split,
    "squeeze.dims": lambda d: (x := d.tensor(), d.dims(x)),
    "unsqueeze": lambda d: (x := d.tensor(), d.int(-x.ndim - 1, x.ndim)),
    "view": lambda d: (x := d.filled().contiguous(), d.one_of([-1], [x.shape[-1], 1, -1], x.shape[::-1])),
    "embedding": lambda d: (d.tensor(FLOATS, [7, 3]), d.indices(d.shape(), 7)),
    "gather": gathered,
    "index.Tensor": indexed,
    "index_put": index_put,
    "index_select": lambda d: (*(x := by_position(d))[:2], d.indices(d.shape(0, 1), x[2])),
    "scatter.src": scattered,
    "scatter.value": lambda d: (*gathered(d), 1),
    "scatter_add": lambda d: (*(x := gathered(d, (*FLOATS[:2], *INTEGERS))), d.plain(x[0].dtype, x[0].shape)),
    **each("any max min", lambda d: (d.filled(least_rank=0),)),
    **each("mean prod", lambda d: (d.plain(FLOATS[:2], None),)),
    **each("amax amin any.dims", lambda d: (x := d.filled(least_rank=0), d.dims(x), d.bool())),
    **each("any.dim max.dim min.dim", lambda d: with_dim(d.filled(NUMBERS, 0), d, d.bool())),
    **each("argmax argmin", lambda d: (x := d.filled(NUMBERS, 0), d.one_of(None, d.dim(x)), d.bool())),
    "mean.dim": lambda d: (x := d.tensor(FLOATS), d.dims(x), d.bool()),
    "sum.dim_IntList": lambda d: (
        x := d.tensor(),
        d.dims(x),
        d.bool(),
        {"dtype": d.one_of(None, torch.float64)},
    ),
    "prod.dim_int": lambda d: with_dim(d.plain((*FLOATS[:2], *BITS), None), d, d.bool()),
    "cumsum": lambda d: with_dim(d.tensor(), d),
    "_softmax": lambda d: with_dim(d.tensor(FLOATS), d, False),
    "topk": top_k,
    **each("var.correction var_mean.correction", variance),
    "_native_batch_norm_legit_no_training": batch_norm,
    "native_group_norm": group_norm,
    "native_layer_norm": layer_norm,
    "mm": factors,
    "bmm": lambda d: factors(d, d.int(0, 3)),
    "addmm": addmm,
    "baddbmm": lambda d: addmm(d, 2),
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "convolution": convolution,
    "avg_pool2d": lambda d: (*pool(d, 2), d.bool(), d.bool()),
    "avg_pool3d": lambda d: (*pool(d, 3), d.bool(), d.bool()),
    "max_pool2d_with_indices": lambda d: (*pool(d, 2), [1], d.bool()),
    "max_pool3d_with_indices": lambda d: (*pool(d, 3), [1], d.bool()),
}
ONLY_FIRST_RESULT = "_norm", "_max_pool", "_with_indices", "_attention"


def overload(name):
    packet, _, form = name.partition(".")
    namespace = torch.ops.prims if packet == "convert_element_type" else torch.ops.aten
    return getattr(getattr(namespace, packet), form or "default")


def test_every_rule_has_a_case():
    assert {*map(overload, CASES)} == {*RULES}


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref", fallback="error") as opened:
        yield opened


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=settings().max_examples // 10, phases=[Phase.generate])  # shrinking takes minutes
@given(data=st.data())
def test_an_operator_agrees_with_eager_torch(name, device, data):
    draw, op = Draw(data), overload(name)
    args = CASES[name](draw)
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})

    def call():
        results = op(*args, **kwargs)
        results = results[0] if any(part in name for part in ONLY_FIRST_RESULT) else results
        return tree_map(torch.clone, results)  # torch itself would make a view that leaves the graph

    try:
        wanted = call()
    except RuntimeError:
        assume(False)
    torch.compiler.reset()
    got = torch.compile(call, backend="opdock", fullgraph=True, dynamic=False, options={"device": device})()
    tensors = [x for x in tree_leaves((args, wanted)) if isinstance(x, torch.Tensor)]
    tolerance = max(TOLERANCES.get(x.dtype, 0) for x in tensors)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
