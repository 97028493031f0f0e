"""Lower Einsum to transposes, sums and matrix products.

Each axis has a label: its letter in the equation or, under an ellipsis, its position from the end of that,
as in "-1". Labels that the output lacks are summed over.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opdock import ops
from opdock.graph.ir.building import apply, cast, from_sizes, indices_below, reshape, transposed, widen
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import NUMBERS, common_dtype
from opdock.opset.nodes import Node, Rule

MAX_CANDIDATES = 16
"""The next pair to contract is chosen among this many operands, since there are quadratically many pairs."""
LEAST_GAIN, SMALL_PRODUCT = 4, 2**16
"""A pair with the fewest axes is passed over only for a product that is smaller by this factor and size."""
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    """A tensor with a label for each of its axes."""

    value: Value
    labels: list[str]

    def grouped(self, *groups: Sequence[str]) -> Value:
        """Return the tensor with one axis for each group of labels. Labels that it lacks count as size 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        shape = [math.prod(sizes.get(label, 1) for label in group) for group in groups]
        return reshape(transposed(self.value, order), shape)


def _einsum(node: Node, *inputs: Value) -> Value:
    dtype = common_dtype(NUMBERS, *(x.spec for x in inputs))
    operands, output = _parsed(node.attrs["equation"], inputs)
    sizes = _sizes_by_label(operands)
    operands = [_diagonal(_squeezed(operand)) for operand in operands]

    uses = _count_uses(operands, output)
    has_own_sum = any(uses[label] == 1 for operand in operands for label in operand.labels)
    if len(operands) - 1 + has_own_sum > 1:  # a single product or sum is wide inside, but a series is not
        operands = [operand._replace(value=widen(operand.value)) for operand in operands]
    operands = [_summed(each, [label for label in each.labels if uses[label] == 1]) for each in operands]

    while len(operands) > 1:
        operands = _with_one_pair_contracted(operands, output, sizes)
    return cast(operands[0].grouped(*([label] for label in output)), dtype)


def _parsed(equation: str, inputs: Sequence[Value]) -> tuple[list[_Operand], list[str]]:
    """Return the inputs with their labels, and the labels of the output."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise ValueError(
            f"its equation {equation!r} has {len(terms)} term(s), and it has {len(inputs)} input(s); "
            "give one term for each input"
        )
    operands = []
    for term, x in zip(terms, inputs, strict=True):
        labels = _labels_of(term, ellipsis_rank=x.rank - len(term.replace("...", "")))
        if len(labels) != x.rank:
            raise ValueError(f"the term {term!r} is for an input of {x.spec}; give one letter for each axis")
        operands.append(_Operand(x, labels))

    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    output = _labels_of(right, ellipsis_rank=sum(not label.isalpha() for label in counts))
    if len({*output}) < len(output) or not {*output} <= counts.keys():
        raise ValueError(f"the output of {equation!r} is {right!r}; give letters of the inputs, each once")
    return operands, output


def _labels_of(term: str, ellipsis_rank: int) -> list[str]:
    """Return the labels of a term, whose ellipsis, if it has one, stands for this many axes."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"its equation has the term {term!r}; give only letters and at most one '...'")
    before, ellipsis, after = match.groups()
    return [*before, *map(str, range(-ellipsis_rank if ellipsis else 0, 0)), *after]


def _sizes_by_label(operands: Sequence[_Operand]) -> dict[str, int]:
    """Return the size of each label. An operand in which it has the size 1 is broadcast."""
    sizes: dict[str, int] = {}
    for value, labels in operands:
        for label, size in zip(labels, value.shape, strict=True):
            on_first_axis, known = value.shape[labels.index(label)], sizes.get(label, 1)
            if size != on_first_axis or (size != 1 and known not in (1, size)):
                name = repr(label) if label.isalpha() else f"axis {label} of the ellipsis"
                other = on_first_axis if size != on_first_axis else known
                raise ValueError(f"{name} has the sizes {other} and {size}; make them equal")
            sizes[label] = size if known == 1 else known
    return sizes


def _count_uses(operands: Sequence[_Operand], output: Sequence[str]) -> Counter[str]:
    """Return how many of the operands and the output have each label."""
    return Counter(itertools.chain(output, *(operand.labels for operand in operands)))


def _squeezed(operand: _Operand) -> _Operand:
    """Drop the axes of size 1. Nothing is left to broadcast then, since a label has one size everywhere."""
    value, labels = operand
    axes = [axis for axis, size in enumerate(value.shape) if size != 1]
    return _Operand(reshape(value, [value.shape[axis] for axis in axes]), [labels[axis] for axis in axes])


def _diagonal(operand: _Operand) -> _Operand:
    """Make one axis of all that have the same label, by taking the elements whose indices on those agree."""
    value, labels = operand
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        others = [axis for axis in range(value.rank) if axis not in (first, second)]
        side = value.shape[first]
        squares = transposed(value, [*others, first, second])
        places = apply(ops.mul, indices_below(side), from_sizes([side + 1], ()))
        value = apply(ops.gather, reshape(squares, [*squares.shape[:-2], side * side]), places, axis=-1)
        labels = [labels[axis] for axis in (*others, first)]
    return _Operand(value, labels)


def _summed(operand: _Operand, labels: Sequence[str]) -> _Operand:
    if not labels:
        return operand
    total = apply(ops.reduce_sum, operand.value, axes=[*map(operand.labels.index, labels)])
    return _Operand(total, [label for label in operand.labels if label not in labels])


def _with_one_pair_contracted(
    operands: Sequence[_Operand], output: Sequence[str], sizes: Mapping[str, int]
) -> list[_Operand]:
    """Replace by their product two operands for which that is small. Outer products come last."""
    uses = _count_uses(operands, output)

    def summed_in(pair: tuple[int, int]) -> set[str]:
        """Return the labels that both operands have, and nothing else has."""
        a, b = (operands[index].labels for index in pair)
        return {label for label in a if label in b and uses[label] == 2}

    def kept_in(pair: tuple[int, int]) -> set[str]:
        return {label for index in pair for label in operands[index].labels} - summed_in(pair)

    def size_of(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in sorted(kept_in(pair)))

    pairs = [*itertools.combinations(range(min(len(operands), MAX_CANDIDATES)), 2)]
    joined = [(a, b) for a, b in pairs if {*operands[a].labels} & {*operands[b].labels}]
    pair, *others = sorted(joined or pairs, key=lambda pair: len(kept_in(pair)))
    for other in others:  # each outcome needs a graph of its own, so only a large gain may change the order
        if size_of(pair) > LEAST_GAIN * size_of(other) + SMALL_PRODUCT:
            pair = other
    product = _contracted(operands[pair[0]], operands[pair[1]], summed_in(pair), sizes)
    return [product, *(operand for index, operand in enumerate(operands) if index not in pair)]


def _contracted(a: _Operand, b: _Operand, summed: Collection[str], sizes: Mapping[str, int]) -> _Operand:
    """Multiply two operands, and sum over these labels, which both have."""
    if not summed:
        labels = [*dict.fromkeys([*a.labels, *b.labels])]
        factors = (operand.grouped(*([label] for label in labels)) for operand in (a, b))
        return _Operand(apply(ops.mul, *factors), labels)
    if a.value.is_constant and not b.value.is_constant:
        a, b = b, a  # only a right factor is packed ahead of the runs
    batch = [label for label in a.labels if label in b.labels and label not in summed]
    depth = [label for label in a.labels if label in summed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    batch_axes = [[label] for label in batch]
    product = apply(ops.matmul, a.grouped(*batch_axes, rows, depth), b.grouped(*batch_axes, depth, columns))
    labels = [*batch, *rows, *columns]
    return _Operand(reshape(product, [sizes[label] for label in labels]), labels)


RULES: dict[str, Rule] = {"Einsum": _einsum}
