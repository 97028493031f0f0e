"""Find the binaries that calls would need at other sizes, so that a kernel store serves those too.

A tiling function chooses its kernels by size: a short row and a long one may have a kernel each, and a large
sum may take a second pass. Only that function knows where the limits lie, so it is asked, for a spread of
sizes. Nothing is allocated or run.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from opdock.kernels import ShapeKind
from opdock.kernels.binaries.values import BINARY_FORM
from opdock.operators.calls import Call
from opdock.operators.on_copies import original_call
from opdock.operators.planner import Planner
from opdock.operators.selection import Choice
from opdock.operators.tiling import each_choice, tile
from opdock.plugin import ND, ArgumentError, CompileError, DeviceInfo, Error, TensorSpec
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Request

SIZES = 1, 2, 3, 4, 7, 17, 100, 1000, 100_000
"""A thin transpose may have a kernel for each of the first four. The usual windows all fit an image of 7."""
MAX_ELEMENTS = 2**28
"""No larger tensor is tried, since a tiling function may take time for each row."""
_CONVOLUTIONS = "Conv2D", "Conv2DInt8"

Inputs = tuple[TensorSpec | None, ...]
Place = tuple[int, int]
"""The position of an input, and one of its axes."""


def load_kernels_for_other_sizes(planner: Planner, handle: KernelHandle) -> None:
    """Load into a handle the binaries that a model's planner would need if its calls so far had other sizes.

    They are taken from the model's own store or packages if those have them, and else compiled.
    """
    assert planner._loader
    calls = [original_call(each.call) for _, each in planner.prepared_calls.items() if each.implementation]
    loader = planner._loader._replace(handle=handle, on_miss=None, loaded=None)
    seen: set[object] = set()

    def load_new_kernels(call: Call) -> bool:
        """Load the kernels that the call needs and no call before it did. Return whether there were any."""
        if not (choice := planner.registry.select(call)):
            return False
        # Where the model runs, another of the implementation's choices may have won.
        variants = each_choice(call, choice.implementation)
        requests = [each for x in variants for each in _requests_of(x, choice, planner.device.info)]
        # A static kernel serves one shape alone.
        wanted = {_identity(each): each for each in requests if not each.sources[each.key].constants}
        new = [request for identity, request in wanted.items() if identity not in seen]
        seen.update(wanted)
        if new:
            prebuilt = [*loader.prebuilt, *choice.prebuilt]
            loader._replace(prebuilt=prebuilt).load(call.definition.op_type, new)
        return bool(new)

    # Some kernels need two sizes to change, so a call that leads to a new one is varied in its turn.
    pending = deque(call for call in calls if call.definition.shape_kind != ShapeKind.INPUT_VALUES)
    while pending:
        call = pending.popleft()
        for inputs in dict.fromkeys([call.inputs, *_resized_inputs(call.inputs)]):
            # Sizes that the operator or its kernel refuses would fail in a run too.
            with suppress(ArgumentError, CompileError):
                resized = _with_inputs(call, inputs)
                if _is_worth_tiling(resized) and load_new_kernels(resized) and inputs != call.inputs:
                    pending.append(resized)


def _with_inputs(call: Call, inputs: Inputs) -> Call:
    """Return a call on other inputs. A convolution's residual follows its result, and not its image."""
    if (
        call.definition.op_type in _CONVOLUTIONS
        and inputs[at := call.definition.input_names.index("residual")]
    ):
        (result,) = call.definition.infer((*inputs[:at], None, *inputs[at + 1 :]), call.attrs, list)
        inputs = *inputs[:at], result, *inputs[at + 1 :]
    return call._replace(inputs=inputs, outputs=call.definition.infer(inputs, call.attrs, list))


def _requests_of(call: Call, choice: Choice, info: DeviceInfo) -> list[Request]:
    """Return what the call's launches need loaded, or nothing if its tiling cannot serve these sizes."""
    info = replace(info, vector_width=choice.vector_width or info.vector_width)
    try:
        return [request for _, _, request in tile(call, choice.implementation, info)[0]]
    except Error:  # as for more blocks than the device runs
        return []


def _identity(request: Request) -> object:
    """Return what tells the request's compiled code apart from that of others."""
    source = request.sources[request.key]
    kernels = [source.kernel, request.tail[1].kernel] if request.tail else [source.kernel]
    # A package gives a new object for its compiled kernel each time.
    return source.dtypes, *((x.body[0].id, x.body[1].symbol) if x.form == BINARY_FORM else x for x in kernels)


def _is_worth_tiling(call: Call) -> bool:
    fits = all(spec.size <= MAX_ELEMENTS for spec in (*call.inputs, *call.outputs) if spec)
    return fits and call.has_work


def _resized_inputs(inputs: Inputs) -> Iterator[Inputs]:
    """Yield the inputs with each group of linked axes set to each of `SIZES` in turn."""
    for places, size in itertools.product(_linked_places(inputs), SIZES):
        yield tuple(
            spec and spec._replace(shape=_with_size(spec.shape, position, places, size))
            for position, spec in enumerate(inputs)
        )


def _with_size(shape: Sequence[int], position: int, places: Iterable[Place], size: int) -> tuple[int, ...]:
    return tuple(size if (position, axis) in places else extent for axis, extent in enumerate(shape))


def _linked_places(inputs: Inputs) -> list[list[Place]]:
    """Return the groups of axes that may change together when a model's sizes do.

    Those are all axes of one extent; those of them that broadcasting lines up; each axis by itself; and all
    but the last few, as a batch and a sequence are. Packed inputs are weights, and keep their shapes.
    """
    groups: dict[object, list[Place]] = {}
    for position, spec in enumerate(inputs):
        if not spec or spec.format is not ND:
            continue
        for axis, extent in enumerate(spec.shape):
            leading = [("all but the last", count) for count in range(spec.ndim - axis)]
            for link in (
                ("extent", extent),
                ("lined up", extent, spec.ndim - axis),
                (position, axis),
                *leading,
            ):
                groups.setdefault(link, []).append((position, axis))
    return list(groups.values())
