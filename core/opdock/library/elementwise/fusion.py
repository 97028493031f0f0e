"""Compose one kernel for a chain of elementwise operators, from the functions that their plain kernels use.

A block takes its share of the output in strips, and each strip goes through stages. A stage is one loop.
Neighbouring steps on float32 vectors share one, and keep their values in registers. Any other value passes
through a strip of local memory in its own dtype, so it is rounded just as it would be between two kernels.
An input that turns out to broadcast is first laid out in such a strip.

A kernel has a parameter for each input, so it is written as Python text, which holds only names made here.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from opdock.kernels import Block, In, InOut, Out, lang
from opdock.library.access import access_for, should_stream
from opdock.library.dtypes import VECTOR_DTYPES, Function
from opdock.library.elementwise.binary import BINARY_FUNCTIONS, root, square
from opdock.library.elementwise.casts import CASTS, cast_key, nearest_integers
from opdock.library.elementwise.chains import OP_TYPE, SCALAR, TENSOR, Step, steps_of
from opdock.library.elementwise.maps import AHEAD, AT_ONCE
from opdock.library.elementwise.unary import UNARY_FUNCTIONS
from opdock.library.launches import block_count, named
from opdock.library.strides import broadcast, merged, next_rows, offset_of, walk_of
from opdock.plugin import ALIGNMENT, DeviceInfo, Implementation, OpCall, Operand, Tiling, dtype_of

LONGEST_STRIP = 2048
STRIP_BYTES = 2**14
"""All strips together are at most this large, so that they stay in the first-level cache."""
SHOWN_STEPS = 4
"""A kernel is named after so many of its steps."""

_SHORT_INTEGERS = "int8", "uint8", "int16", "uint16"
"""float32 holds each of these exactly."""
_MAX_TRUNCATED = 2**16
_POWERS: dict[tuple[float, ...], Function] = {(2.0,): square, (0.5,): root}


class Computation(NamedTuple):
    """A step of a chain, with the kernel function that computes it."""

    step: Step
    compute: Function
    is_on_vectors: bool


@lru_cache(maxsize=256)
def fused_implementation(chain: str, input_dtypes: tuple[str, ...], device: DeviceInfo) -> Implementation:
    """Return the implementation of a chain, for inputs of these dtypes."""
    steps = steps_of(chain)
    inputs = sorted(
        {name for step in steps for name in step.operands} - {step.name for step in steps}, key=_number
    )
    dtypes = dict(zip(inputs, input_dtypes, strict=True)) | {step.name: step.dtype for step in steps}
    makers = {step.name: step for step in steps}
    stages = _stages(
        [computation_of(step, dtypes[step.operands[0]], makers.get(step.operands[0])) for step in steps]
    )
    writer = _KernelWriter(inputs, dtypes, stages)

    element_bytes = sum(dtype_of(dtypes[name]).itemsize for name in writer.in_strips)
    room = min(STRIP_BYTES, device.local_memory_bytes - ALIGNMENT * len(writer.in_strips))
    capacity = max(min(LONGEST_STRIP, room // max(element_bytes, 1)), 1)
    if capacity > (per_iteration := AT_ONCE * device.vector_width):
        capacity -= capacity % per_iteration

    names: dict[str, Any] = {"Block": Block, "In": In, "Out": Out, "lay_out": _lay_out, "CAPACITY": capacity}
    names |= access_for(device)._asdict() | {
        f"{name}_dtype": dtype_of(dtypes[name]) for name in writer.in_strips
    }
    for step, compute, _ in (each for stage in stages for each in stage):
        names[f"{step.name}_of"] = compute
        names |= {f"{step.name}_attribute{number}": value for number, value in enumerate(step.attributes)}
    exec(compile("\n".join(writer.lines()), "<fused elementwise operators>", "exec"), names)
    kernel = named(
        "_".join(["fused", *(step.op_type.lower() for step in steps[:SHOWN_STEPS])]), names["fused"]
    )
    tiling = partial(_tile, inputs, capacity)
    return Implementation(op_type=OP_TYPE, kernels={0: kernel}, tiling=tiling, traceable=True)


def _number(name: str) -> int:
    return int(name[1:])


def _truncated(x: lang.Vector) -> lang.IntVector:
    """Return lanes that are at most `_MAX_TRUNCATED` in size as integers, towards zero, and NaN as 0."""
    whole = lang.floor(abs(x))
    return nearest_integers(lang.where(x > 0.0, whole, lang.where(x < 0.0, -whole, 0.0)))


def _is_narrowly_clipped(step: Step | None) -> bool:
    """Return whether a step gives floats that are at most `_MAX_TRUNCATED` in size, or NaN."""
    return (
        step is not None
        and step.op_type == "Clip"
        and all(abs(bound) <= _MAX_TRUNCATED for bound in step.attributes)
    )


def computation_of(step: Step, dtype: str, maker: Step | None) -> Computation:
    """Return a step with its function, for a first operand of this dtype that an earlier step may make."""
    if step.op_type == "Where":
        return Computation(step, lambda condition, a, b: a if condition else b, False)
    if step.op_type == "Cast":
        if dtype in VECTOR_DTYPES and step.dtype in VECTOR_DTYPES:
            return Computation(step, lambda x: x, True)  # its load widens, and its store rounds
        # These two begin a dequantisation and end a quantisation.
        if dtype in _SHORT_INTEGERS and step.dtype in VECTOR_DTYPES:
            return Computation(step, lambda x: lang.to_floats(x), True)
        if dtype == "float32" and step.dtype in _SHORT_INTEGERS and _is_narrowly_clipped(maker):
            return Computation(step, _truncated, True)
        conversions = next(each for dtypes, each in CASTS.items() if dtype in dtypes)
        return Computation(step, conversions[cast_key(dtype_of(dtype), dtype_of(step.dtype))], False)
    if step.op_type == "Pow":
        power, step = _POWERS.get(step.attributes), step._replace(attributes=())
        if power and dtype in VECTOR_DTYPES:
            return Computation(step, power, True)
    functions = (each for each in (*UNARY_FUNCTIONS, *BINARY_FUNCTIONS) if each.op_type == step.op_type)
    function = next(each for each in functions if dtype in each.dtypes)
    return Computation(step, function.compute, function.is_on_vectors)


def _stages(computations: Sequence[Computation]) -> list[list[Computation]]:
    stages: list[list[Computation]] = []
    for each in computations:
        last = stages[-1] if stages else []
        unrounded = {step.name for step, _, _ in last if step.dtype != "float32"}
        if last and last[0].is_on_vectors and each.is_on_vectors and unrounded.isdisjoint(each.step.operands):
            last.append(each)
        else:
            stages.append([each])
    return stages


class _KernelWriter:
    """Writes the function `fused`. Its `i` counts within the strip, which starts at element `at`."""

    def __init__(
        self, inputs: Sequence[str], dtypes: Mapping[str, str], stages: Sequence[Sequence[Computation]]
    ) -> None:
        self._inputs = inputs
        self._dtypes = dtypes
        self._stages = stages
        self._scalars = [name for name in inputs if name.startswith(SCALAR)]
        self._tensors = [name for name in inputs if name.startswith(TENSOR)]
        self._output = stages[-1][-1].step.name
        read = dict.fromkeys(name for stage in stages for name in _read_by(stage))
        self.in_strips = [name for name in read if name not in self._scalars]
        """The inputs and steps that have a strip of local memory."""

    def lines(self) -> Iterator[str]:
        buffers = "".join(f"{name}: In, " for name in self._inputs)
        layouts = "".join(
            f", {x}_rows: In, {x}_length: int, {x}_step: int, {x}_varies: int" for x in self._tensors
        )
        yield f"def fused(block: Block, {buffers}y: Out, strip: int, streams: int{layouts}) -> None:"
        yield "    width = block.width"
        yield "    share = block.range(y.size, width)"
        yield from (f"    {name}_strip = block.local(CAPACITY, {name}_dtype)" for name in self.in_strips)
        yield from (f"    {name}_value = {name}[0]" for name in self._scalars)
        yield "    for at in range(share.start, share.stop, strip):"
        yield "        count = min(strip, share.stop - at)"
        yield from (f"        {line}" for line in self._laying_out())
        for stage in self._stages:
            loops = self._on_vectors(stage) if stage[0].is_on_vectors else self._on_scalars(stage[0].step)
            yield from (f"        {line}" for line in loops)

    def _laying_out(self) -> Iterator[str]:
        """Lay out the inputs that broadcast. One loop takes all of a dtype, which keeps the code small."""
        for dtype in dict.fromkeys(self._dtypes[name] for name in self._tensors):
            alike = [name for name in self._tensors if self._dtypes[name] == dtype]
            # Python would build one long tuple as a list, which the kernel language lacks.
            items = " + ".join(
                f"(({x}, {x}_rows, {x}_length, {x}_step, {x}_varies, {x}_strip),)" for x in alike
            )
            yield f"for x, rows, length, step, varies, laid_out in {items}:"
            yield "    if length and (varies or at == share.start):"
            yield "        lay_out(block, x, rows, length, step, at, count, laid_out)"
        for x in self._tensors:
            yield f"{x}_source, {x}_at = ({x}_strip, 0) if {x}_length else ({x}, at)"

    def _on_scalars(self, step: Step) -> Iterator[str]:
        elements = {
            name: f"{name}_value" if name in self._scalars else "{}[{}]".format(*self._place(name))
            for name in step.operands
        }
        yield "for i in block.parallel(range(count)):"
        yield "    {}[{}] = {}".format(*self._place(step.name), call_text(step, elements))

    def _on_vectors(self, stage: Sequence[Computation]) -> Iterator[str]:
        yield f"whole = count - count % ({AT_ONCE} * width)"
        yield f"for i in range(0, whole, {AT_ONCE} * width):"
        yield from (
            f"    {x}_source.prefetch({x}_at + i + {AHEAD})" for x in _read_by(stage) if x in self._tensors
        )
        yield from (f"    {line}" for line in self._vector_steps(stage, AT_ONCE, "width"))
        yield "for i in range(whole, count, width):"
        yield from (f"    {line}" for line in self._vector_steps(stage, 1, "count - i"))

    def _vector_steps(self, stage: Sequence[Computation], vectors: int, lanes: str) -> Iterator[str]:
        """Do each step for several vectors before the next, so that the processor can overlap them."""
        loaded: set[str] = set()
        for step, _, _ in stage:
            for name in sorted({*step.operands} & {*_read_by(stage)} - loaded):
                loaded.add(name)
                yield from (f"{name}_{n} = {self._loading(name, n, lanes)}" for n in range(vectors))
            for n in range(vectors):
                yield f"{step.name}_{n} = {call_text(step, {name: f'{name}_{n}' for name in step.operands})}"
            buffer, index = self._place(step.name)
            for n in range(vectors if step.name in (*self.in_strips, self._output) else 0):
                arguments = f"block, {buffer}, {index} + {n} * width, {step.name}_{n}"
                streams = step.name == self._output and lanes == "width" and step.dtype in VECTOR_DTYPES
                yield f"store_whole({arguments}, streams)" if streams else f"store({arguments}, {lanes})"

    def _loading(self, name: str, number: int, lanes: str) -> str:
        """Return the expression that gives a value's vector of this number, counted from element `i`."""
        is_float = self._dtypes[name] in VECTOR_DTYPES
        if name in self._scalars:
            return f"block.{'splat' if is_float else 'splat_int'}({name}_value)"
        buffer, index = self._place(name)
        return f"{'load(' if is_float else 'load_int(block, '}{buffer}, {index} + {number} * width, {lanes})"

    def _place(self, name: str) -> tuple[str, str]:
        """Return the buffer that holds a value, and the index of its element `i`."""
        if name in self._tensors:
            return f"{name}_source", f"{name}_at + i"
        return ("y", "at + i") if name == self._output else (f"{name}_strip", "i")


def _read_by(stage: Sequence[Computation]) -> list[str]:
    """Return the values that a stage takes from memory."""
    own = {step.name for step, _, _ in stage}
    return [*dict.fromkeys(name for step, _, _ in stage for name in step.operands if name not in own)]


def call_text(step: Step, spellings: Mapping[str, str]) -> str:
    """Return the Python text that computes a step, given the text of each of its operands."""
    attributes = (f"{step.name}_attribute{number}" for number in range(len(step.attributes)))
    return f"{step.name}_of({', '.join([*(spellings[name] for name in step.operands), *attributes])})"


def _lay_out(
    block: Block, x: In, rows: In, row_length: int, step: int, start: int, count: int, strip: InOut
) -> None:
    """Copy the elements of an input that `count` outputs from `start` on use. `step` is 0 or 1."""
    done = 0
    while done < count:
        row, column, length, alike = next_rows(start + done, start + count, row_length, rows, rows)
        at, row_step = offset_of(row, rows) + column * step, rows[1]
        for _ in range(alike):
            if step:
                for i in block.parallel(range(length)):
                    strip[done + i] = x[at + i]
            else:
                element = x[at]
                for i in block.parallel(range(length)):
                    strip[done + i] = element
            at, done = at + row_step, done + length


def _layout_of(x: Operand, y: Operand) -> tuple[tuple[int, ...], int, int, int]:
    """Return an input's walk over rows, their length and step, and after how many outputs it repeats.

    The length is 0 for an input that does not broadcast, and so is read where it lies.
    """
    if x.size == y.size:
        return (1, 0), 0, 1, y.size
    axes = merged(y.shape, broadcast(x.shape, len(y.shape)))
    *rows, (length, step) = axes
    slowest_extent, slowest_step = axes[0]
    return walk_of(rows, 0), length, step, y.size if slowest_step else y.size // slowest_extent


def _tile(inputs: Sequence[str], capacity: int, call: OpCall) -> list[Tiling]:
    (y,) = call.outputs
    layouts = [
        _layout_of(x, y) for name, x in zip(inputs, call.inputs, strict=True) if name.startswith(TENSOR)
    ]
    # If a strip holds whole periods of an input that repeats, such as a bias, that is laid out only once.
    periods = (period for _, length, _, period in layouts if length and period <= capacity)
    strip = capacity - capacity % next(periods, 1)
    args = [*call.inputs, y, strip, should_stream(call.device, y)]
    for rows, length, step, period in layouts:
        args += rows, length, step, strip % period
    return [Tiling(block_dim=block_count(call.device, y.size), args=args)]
