"""Decision trees as flat arrays, in which all examples descend all trees together."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opdock.operators.definition import Array

COMPARISONS = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
}
MODES = [*COMPARISONS, "BRANCH_MEMBER", "LEAF"]
"""A tree node's mode is a position in this list. TreeEnsemble numbers its branches in the same way."""
MEMBER, LEAF = MODES.index("BRANCH_MEMBER"), MODES.index("LEAF")
AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}
"""Each `aggregate_function` by its name. TreeEnsemble gives its position in this table instead."""
_VOTES_AT_ONCE = 2**18
"""This bounds the memory of a descent, however many examples there are."""


@dataclass(frozen=True)
class Forest:
    """The nodes of several trees, each known by its position, and the votes that their leaves cast."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    """Whether a NaN takes a node's true branch."""
    members: Array
    """The sets that MEMBER nodes test, as complex numbers: the node's position, and one of its values."""
    vote_leaves: Array
    vote_targets: Array
    vote_weights: Array

    def __post_init__(self) -> None:
        by_node = (
            self.modes,
            self.features,
            self.thresholds,
            self.if_true,
            self.if_false,
            self.missing_is_true,
        )
        by_vote = self.vote_leaves, self.vote_targets, self.vote_weights
        for arrays, what in (by_node, "nodes"), (by_vote, "leaves"):
            if len(lengths := {len(array) for array in arrays}) > 1:
                raise ValueError(f"its lists of {what} have the lengths {sorted(lengths)}; make them equal")
        for positions in self.roots, self.if_true, self.if_false, self.vote_leaves:
            _require_below(len(self.modes), positions, "tree node")
        _require_below(len(MODES), self.modes, "mode")

    def scores(self, rows: Array, target_count: int, aggregate: str = "SUM") -> Array:
        """Return the aggregate of the votes for each example and target, or 0 where there is none."""
        if aggregate not in AGGREGATES:
            raise ValueError(f"its aggregate_function is {aggregate!r}; give one of {', '.join(AGGREGATES)}")
        combine = AGGREGATES[aggregate]
        _require_below(rows.shape[1], self._features_used, "feature")
        _require_below(target_count, self._targets_used, "target or class")
        scores = np.full(len(rows) * target_count, 0.0 if combine is np.add else np.nan)
        for examples, votes in self._votes(rows):
            combine.at(scores, examples * target_count + self.vote_targets[votes], self.vote_weights[votes])
        if combine is not np.add:
            scores[np.isnan(scores)] = 0
        if aggregate == "AVERAGE":
            scores /= len(self.roots)
        return scores.reshape(len(rows), target_count)

    @cached_property
    def _features_used(self) -> Array:
        return np.unique(self.features[self.modes != LEAF])

    @cached_property
    def _targets_used(self) -> Array:
        return np.unique(self.vote_targets)

    @cached_property
    def _branch_modes_used(self) -> list[int]:
        return sorted(set(self.modes.tolist()) - {LEAF})

    @cached_property
    def _votes_by_leaf(self) -> tuple[Array, Array, Array]:
        """The votes in the order of their leaves, and for each node where its votes start and how many."""
        counts = np.bincount(self.vote_leaves, minlength=len(self.modes))
        return np.argsort(self.vote_leaves, kind="stable"), counts.cumsum() - counts, counts

    @cached_property
    def _rows_at_once(self) -> int:
        _, _, counts = self._votes_by_leaf
        most_votes = len(self.roots) * int(counts.max(initial=1))
        return max(_VOTES_AT_ONCE // max(most_votes, 1), 1)

    def _votes(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Yield, for a few examples at a time, the example of each vote that is cast, and the votes."""
        order, starts, counts = self._votes_by_leaf
        for first in range(0, len(rows), self._rows_at_once):
            chunk = np.arange(first, min(first + self._rows_at_once, len(rows)))
            examples = chunk.repeat(len(self.roots))
            leaves = self._descend(rows, examples, np.tile(self.roots, len(chunk)))
            # A leaf may cast several votes, which follow one another in `order`.
            repeats = counts[leaves]
            within_leaf = np.arange(repeats.sum()) - (repeats.cumsum() - repeats).repeat(repeats)
            yield examples.repeat(repeats), order[starts[leaves].repeat(repeats) + within_leaf]

    def _descend(self, rows: Array, examples: Array, positions: Array) -> Array:
        """Move each position down to the leaf that its example reaches."""
        moving = np.arange(len(positions))
        for _ in range(len(self.modes) + 1):
            moving = moving[self.modes[positions[moving]] != LEAF]
            if not moving.size:
                return positions
            nodes = positions[moving]
            is_true = self._takes_true_branch(nodes, rows[examples[moving], self.features[nodes]])
            positions[moving] = np.where(is_true, self.if_true[nodes], self.if_false[nodes])
        raise ValueError("one of its trees has a cycle; export the model again")

    def _takes_true_branch(self, nodes: Array, values: Array) -> Array:
        """Return whether each value of a feature passes the test of its tree node."""
        is_true: Array = np.isnan(values) & self.missing_is_true[nodes]
        modes, thresholds = self.modes[nodes], self.thresholds[nodes]
        for mode in self._branch_modes_used:
            if mode == MEMBER:
                is_true |= np.isin(node_value_pairs(nodes, values), self.members)
            else:
                is_true |= (modes == mode) & COMPARISONS[MODES[mode]](values, thresholds)
        return is_true


def node_value_pairs(nodes: Array, values: Array) -> Array:
    """Return each node's position and its value as one complex number, so that NumPy can search for pairs."""
    return np.stack([nodes, values], axis=1, dtype=np.float64).view(np.complex128)[:, 0]


def _require_below(count: int, indices: Array, what: str) -> None:
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ValueError(
            f"its trees use {what} {outside[-1]}, but there are {count}; check the model and its input"
        )
