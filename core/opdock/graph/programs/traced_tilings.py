"""Run a tiling function on symbolic sizes, so that later sizes need only a little arithmetic.

Calling a tiling function and preparing its launches takes about a tenth of a millisecond, which for a dozen
calls is as long as a short query runs. A traced tiling has every word of its launches' arguments as an
expression of the sizes. It holds for as long as the function would take the same branches, as its guards say.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opdock.graph.sizes.dims import SizeScope, hint_of, is_symbolic, simplest
from opdock.graph.sizes.table import Getter, SizeTable
from opdock.operators.calls import Call
from opdock.operators.dispatch import PreparedCall
from opdock.operators.on_copies import OnCopies
from opdock.operators.tiling import tiling_input
from opdock.plugin import Binder, Operand, Tiling
from opdock.runtime.execution.chain import Piece, ResizedLaunch
from opdock.runtime.execution.commands import KernelLaunch
from opdock.runtime.launching.arguments import WORD, completed

MAX_ARGUMENT_BYTES = 4096
"""Longer arguments are tables that a tiling has computed for one size."""


class _Launch(NamedTuple):
    command: KernelLaunch
    binder: Binder
    pack: Callable[..., bytes]
    words_in: Getter
    """It picks the words of the launch's arguments, and then its number of blocks."""


class TracedTiling:
    """A call's launches for all sizes that satisfy some guards."""

    def __init__(
        self, prepared: PreparedCall, launches: list[_Launch], table: SizeTable, workspace: int
    ) -> None:
        self.prepared = prepared
        self._launches = launches
        self._workspace = table.position_of(workspace)
        self._sizes_for = table.finish()

    def at(self, own_sizes: Sequence[int]) -> tuple[Piece, int] | None:
        """Return the launches and the workspace's size for the call's own sizes, or None if a guard fails."""
        if (sizes := self._sizes_for(own_sizes)) is None:
            return None
        try:
            launches = [
                ResizedLaunch(binder, pack(*words_in(sizes)), command)
                for command, binder, pack, words_in in self._launches
            ]
        except struct.error:
            return None  # a word does not fit 64 bits, which the tiling function's own checks will explain
        return launches, sizes[self._workspace]


def traced(
    prepared: PreparedCall, own_sizes: Sequence[int], call_at: Callable[[Sequence[int]], Call]
) -> TracedTiling | None:
    """Return a prepared call's tiling for other sizes too, or None if it would serve no others.

    Args:
        prepared: The call at `own_sizes`, by an implementation that is `traceable`.
        own_sizes: The sizes of the call that may vary.
        call_at: Returns the call with other values, or symbols, in place of those.
    """
    context, scope = prepared.context, SizeScope()
    assert prepared.implementation
    assert prepared.executable
    assert context.scheduler
    if isinstance(prepared.call.definition, OnCopies):
        return None  # its commands begin with copies, which its tiling knows nothing of
    if prepared.implementation.choices:
        return None  # other sizes may have another winner
    symbols = [scope.add_parameter(size, f"size{number}") for number, size in enumerate(own_sizes)]
    given = tiling_input(call_at(symbols), context.info)
    commands: Sequence[Any] = prepared.executable.commands
    if not all(isinstance(x, KernelLaunch) and len(x.arguments) <= MAX_ARGUMENT_BYTES for x in commands):
        return None
    try:
        tilings: Sequence[Tiling] = prepared.implementation.tiling(given)
    except (TypeError, AttributeError):
        return None  # it needs something that only an `int` has, and so is called for each size
    if len(commands) != len(tilings) or any(tiling.static for tiling in tilings):
        return None  # it has atomic cleans or tails, or its sizes are compiled in
    table, launches = SizeTable(scope), []
    for tiling, command in zip(tilings, commands, strict=True):
        args = completed(prepared.implementation.kernels[tiling.key].code(), tiling.args)
        words = [*_argument_words(args, command.arguments), tiling.block_dim]
        packing = struct.Struct(f"<{len(words)}q")
        is_alike = packing.pack(*map(hint_of, words)) == command.arguments + struct.pack(
            "<q", command.block_dim
        )
        # This comparison also becomes a guard, in place of the check that each tiling gets.
        if not is_alike or not 1 <= tiling.block_dim <= context.info.max_block_dim:
            raise context.backend.nonsense(
                f"the tiling of {prepared.call}",
                tilings,
                "the same launches for symbolic sizes as for plain ones",
            )
        if (binder := context.scheduler.resizable_binder(command.unbound())) is None:
            return None
        launches.append(_Launch(command, binder, packing.pack, table.getter(words)))
    workspace = max(given.workspace_size, min(prepared.workspace_size, 1))
    return TracedTiling(prepared, launches, table, workspace) if is_symbolic(map(simplest, symbols)) else None


def _argument_words(args: Sequence[Any], packed: bytes) -> list[int]:
    """Return a launch's arguments as `pack` lays them out. A float's bits come from the packed ones."""
    words: list[int] = []
    tiling_data: list[int] = []
    for value in args:
        if isinstance(value, Operand):
            # A buffer's place is no word, so a guard fixes it. Another keeps the buffer empty or not.
            int(value.offset), bool(value.nbytes)
            words += 0, value.nbytes // value.dtype.itemsize
        elif isinstance(value, tuple):
            words += 0, len(value)
            tiling_data += value
        else:
            (bits,) = struct.unpack_from("<q", packed, len(words) * WORD)
            if is_symbolic([value]) and hint_of(value) != bits:
                int(value)  # a size that is given for a float is fixed too
            words.append(value if is_symbolic([simplest(value)]) else bits)
    return [*words, *tiling_data]
