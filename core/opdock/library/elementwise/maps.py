"""Apply a function to each element of one input."""

from collections.abc import Iterator

from opdock.kernels import Block, In, Kernel, Out
from opdock.library.access import Access, should_stream
from opdock.library.dtypes import Function
from opdock.library.elementwise.casts import CASTS, cast_key
from opdock.library.elementwise.functions import ElementFunction
from opdock.library.elementwise.unary import UNARY_FUNCTIONS
from opdock.library.launches import block_count, named
from opdock.plugin import Implementation, OpCall, Tiling

AT_ONCE = 4
"""So many vectors are computed side by side, so that the steps of a long function overlap."""
AHEAD = 512
"""The input is fetched this many elements ahead."""


def _with_two_attributes(compute: Function) -> Function:
    """Return the function with a parameter for each of the two attributes that all of these kernels take."""
    count = compute.__code__.co_argcount - 1 if hasattr(compute, "__code__") else 0
    return [lambda x, _, __: compute(x), lambda x, first, _: compute(x, first), compute][count]


def _vector_kernel(access: Access, name: str, function: Function) -> Kernel:
    compute, (load, store, store_whole, _) = _with_two_attributes(function), access

    def map_vectors(block: Block, x: In, y: Out, first: float, second: float, streams: int) -> None:
        share, width = block.range(y.size, block.width), block.width
        whole = share.stop - (share.stop - share.start) % (AT_ONCE * width)
        results = block.registers(1, AT_ONCE)
        for i in range(share.start, whole, AT_ONCE * width):
            for j in range(AT_ONCE):
                x.prefetch(i + j * width + AHEAD)
                results[0, j] = compute(load(x, i + j * width, width), first, second)
            for j in range(AT_ONCE):
                store_whole(block, y, i + j * width, results[0, j], streams)
        for i in range(whole, share.stop, width):
            store(block, y, i, compute(load(x, i, share.stop - i), first, second), share.stop - i)

    return named(name, map_vectors)


def _scalar_kernel(name: str, function: Function) -> Kernel:
    compute = _with_two_attributes(function)

    def map_scalars(block: Block, x: In, y: Out, first: float, second: float, streams: int) -> None:
        for i in block.parallel(block.range(y.size)):
            y[i] = compute(x[i], first, second)

    return named(name, map_scalars)


def _tile(call: OpCall) -> list[Tiling]:
    (x,), (y,), attributes = call.inputs, call.outputs, (*call.attrs.values(), 0.0, 0.0)
    args = x, y, *attributes[:2], should_stream(call.device, y)
    return [Tiling(block_dim=block_count(call.device, y.size), args=args)]


def _tile_cast(call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    key, blocks = cast_key(x.dtype, y.dtype), block_count(call.device, y.size)
    return [Tiling(key=key, block_dim=blocks, args=(x, y, 0.0, 0.0, False))]


def mapping(access: Access, function: ElementFunction, name: str) -> Implementation:
    """Return the implementation of an operator with one input, by a kernel of this name."""
    op_type, dtypes, compute, is_on_vectors = function
    kernel = _vector_kernel(access, name, compute) if is_on_vectors else _scalar_kernel(name, compute)
    return Implementation(op_type=op_type, dtypes=dtypes, kernels={0: kernel}, tiling=_tile)


def implementations(access: Access) -> Iterator[Implementation]:
    yield from (mapping(access, function, function.op_type.lower()) for function in UNARY_FUNCTIONS)
    for dtypes, conversions in CASTS.items():
        kernels = {int(key): _scalar_kernel("cast", convert) for key, convert in conversions.items()}
        yield Implementation(op_type="Cast", dtypes=dtypes, kernels=kernels, tiling=_tile_cast)
