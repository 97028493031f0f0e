"""The built-in operators."""

from opdock.ops.data_dependent import compress, nonzero, range, unique
from opdock.ops.elementwise import add, cast, div, erf, exp, gelu, mul, pow, relu, sqrt, sub
from opdock.ops.movement import concat, gather, slice, transpose
from opdock.ops.pooling import avg_pool2d, max_pool2d
from opdock.ops.products import conv2d, matmul
from opdock.ops.reductions import layer_norm, reduce_mean, reduce_sum, softmax

__all__ = [
    "add",
    "avg_pool2d",
    "cast",
    "compress",
    "concat",
    "conv2d",
    "div",
    "erf",
    "exp",
    "gather",
    "gelu",
    "layer_norm",
    "matmul",
    "max_pool2d",
    "mul",
    "nonzero",
    "pow",
    "range",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "slice",
    "softmax",
    "sqrt",
    "sub",
    "transpose",
    "unique",
]
