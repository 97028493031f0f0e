"""`opdock explain`."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from opdock import ops
from opdock.cli.local_imports import imported_source
from opdock.cli.terminal import Backend, Deterministic, Mode, Source, by_name
from opdock.kernels.binaries.files import JSON_SUFFIX, checked_path
from opdock.operators.calls import Call, Preference, Verdict, in_full
from opdock.operators.definition import Definition
from opdock.operators.examples import DEFAULT_SHAPE, Example
from opdock.operators.operator import Operator, find_operator
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError, Status, TensorSpec
from opdock.plugin.modes import checked_mode
from opdock.runtime import device as devices
from opdock.runtime.support.text import printable
from opdock.runtime.tensors.specs import checked_dtype

if TYPE_CHECKING:
    from opdock.operators.packages.matching import TensorInfo

_TENSOR = re.compile(r"(\w+)(?:\[((?:\d{1,18},)*\d{0,18})\])?(?::(\w+))?")
Slot = list["TensorInfo"] | None

_ONNX_NAMES = {
    "And": ops.bitwise_and,
    "AveragePool": ops.avg_pool2d,
    "BatchNormalization": ops.batch_norm,
    "Conv": ops.conv2d,
    "Gemm": ops.matmul,
    "LayerNormalization": ops.layer_norm,
    "MaxPool": ops.max_pool2d,
    "Not": ops.bitwise_not,
    "Or": ops.bitwise_or,
    "RMSNormalization": ops.rms_norm,
    "Upsample": ops.resize,
    "Xor": ops.bitwise_xor,
    # ONNX Runtime defines the rest for itself.
    "BiasGelu": ops.gelu,
    "EmbedLayerNormalization": ops.layer_norm,
    "FastGelu": ops.gelu_tanh,
    "FusedConv": ops.conv2d,
    "FusedGemm": ops.matmul,
    "FusedMatMul": ops.matmul,
    "GroupQueryAttention": ops.attention,
    "MultiHeadAttention": ops.attention,
    "QuickGelu": ops.swish,
    "SimplifiedLayerNormalization": ops.rms_norm,
    "SkipLayerNormalization": ops.layer_norm,
    "SkipSimplifiedLayerNormalization": ops.rms_norm,
}
"""The nodes whose work is mainly done by one operator of another name."""
_DEFAULT_SHAPES = [
    (DEFAULT_SHAPE, DEFAULT_SHAPE),
    (DEFAULT_SHAPE, (64,)),
    ((1, 64, 64, 64), (64, 64, 3, 3)),
    ((1, 8, 64, 64), (1, 8, 64, 64)),
]
"""These pairs are tried in turn for inputs with no shape. Each is for the first input, and the others."""


def explain(
    target: Annotated[
        str,
        typer.Argument(
            help="An operator, by its op type or its name in od.ops or ONNX; or a config file.",
            metavar="OP_TYPE|CONFIG.json",
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            help=r"The next input: DTYPE\[SHAPE]:FORMAT, a list of them joined by +, or none.",
            metavar="TENSOR",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", help="The next output, for a config.", metavar="TENSOR")
    ] = None,
    attrs: Annotated[
        list[str] | None,
        typer.Option("--attr", help="An attribute: JSON, or else text.", metavar="NAME=VALUE"),
    ] = None,
    backend: Backend = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
    key_text: Annotated[
        str | None, typer.Option(help="For a config in key mode 2, the operator's own part of the key.")
    ] = None,
    source: Source = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say which binary a call gets, and why it gets no other."""
    preference = Preference(checked_mode(mode), deterministic)
    slots = [_slot("--input", text) for text in inputs or ()]
    values = {name: _value(text) for name, text in by_name("--attr", "NAME=VALUE", attrs).items()}
    if target.lower().endswith(JSON_SUFFIX):
        if source or backend:
            raise ArgumentError("--source and --backend are for an op type; leave them out for a config")
        results = [_slot("--output", text) for text in outputs or ()]
        verdicts, outcome = _of_config(
            checked_path(target, "the config"), slots, results, values, preference, key_text
        )
    elif outputs or key_text is not None:
        raise ArgumentError(
            f"--output and --key-text are for a config; leave them out, since {target} works out its own"
        )
    else:
        with imported_source(source), devices.open(backend) as device:
            verdicts, outcome = Planner(device).explain(
                _call(_operator_named(target)._definition, slots, values, preference)
            )
    if as_json:
        print(json.dumps(_as_document(verdicts, outcome), indent=2))
    else:
        print(*map(printable, in_full(verdicts, outcome)), sep="\n")


def _of_config(
    path: Path,
    inputs: list[Slot],
    outputs: list[Slot],
    attrs: Mapping[str, Any],
    preference: Preference,
    key_text: str | None,
) -> tuple[list[Verdict], str | None]:
    from opdock.operators.packages.matching import Query, Selector
    from opdock.operators.packages.package import op_type_of, read_config

    config = read_config(path)
    selector = Selector(op_type_of(path, config), config)
    names = max(
        ([attr.name for attr in entry.attrs or ()] for entry in selector.entries), key=len, default=[]
    )
    if unknown := [name for name in attrs if name not in names]:
        raise ArgumentError(f"{path} has no attribute {unknown[0]!r}; it has: {', '.join(names) or 'none'}")
    verdicts = selector.verdicts(
        Query(inputs, outputs, [attrs.get(name) for name in names], *preference, key_text)
    )
    if any(verdict.is_chosen for verdict in verdicts):
        return verdicts, None
    return (
        verdicts,
        f"no binary fits (status {Status.OPERATOR_ERROR})"
        if verdicts
        else f"the config has no binaries (status {Status.NO_BINARIES})",
    )


def _operator_named(name: str) -> Operator:
    """Return the operator of this op type, or else the built-in one that is spelt so in od.ops or ONNX."""

    def normalised(text: str) -> str:
        return text.replace("_", "").lower()

    try:
        return find_operator(name)
    except ArgumentError:
        built_in = {key: op for key, op in vars(ops).items() if isinstance(op, Operator)} | _ONNX_NAMES
        spellings = {normalised(text): op for key, op in built_in.items() for text in (key, op.op_type)}
        if normalised(name) not in spellings:
            raise
    found = spellings[normalised(name)]
    print(f"note: {printable(name)} is the operator {found.op_type}", file=sys.stderr)
    return found


def _call(
    definition: Definition, slots: Sequence[Slot], attrs: Mapping[str, Any], preference: Preference
) -> Call:
    """Return the call that the options describe. With no inputs, it has the required ones, of float32."""
    slots = slots or [_slot("--input", "float32")] * max(definition.required_inputs, 1)
    tensors = [tensor for slot in slots for tensor in ((None,) if slot is None else slot)]
    if formats := [tensor.format for tensor in tensors if tensor and tensor.format != "ND"]:
        raise ArgumentError(
            f"--input has the format {formats[0]}, "
            "but an operator's tensors are ND unless prepack made them; leave it out"
        )
    refusals = []
    for first, others in _DEFAULT_SHAPES:
        specs = [tensor and _spec(tensor, others if i else first) for i, tensor in enumerate(tensors)]
        try:
            call = Example(*specs, **attrs)._call(definition, np.dtype(np.float32))
        except ArgumentError as refusal:
            refusals.append(refusal)
        else:
            return call._replace(preference=Preference.of(*preference))
    raise refusals[0]


def _spec(tensor: "TensorInfo", default_shape: tuple[int, ...]) -> TensorSpec:
    shape = default_shape if tensor.shape is None else tuple(tensor.shape)
    return TensorSpec(shape, checked_dtype(tensor.dtype))


def _slot(option: str, text: str) -> Slot:
    from opdock.operators.packages.dtypes import canonical_dtype
    from opdock.operators.packages.matching import TensorInfo

    compact = "".join(text.split())
    if compact.lower() in ("none", "null"):
        return None
    tensors = []
    for part in compact.split("+"):
        if not (found := _TENSOR.fullmatch(part)):
            raise ArgumentError(
                f"{option} is {text!r}; write it as float32, 'float32[4,8]', 'float16[2,3,9,9]:NCHW' or none"
            )
        dtype, shape, format = found.groups()
        sizes = None if shape is None else [int(size) for size in shape.split(",") if size]
        tensors.append(TensorInfo(canonical_dtype(dtype), (format or "ND").upper(), sizes))
    return tensors


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def _as_document(verdicts: Sequence[Verdict], outcome: str | None) -> dict[str, Any]:
    return {
        "chosen": next((verdict.candidate for verdict in verdicts if verdict.is_chosen), None),
        "outcome": outcome,
        "candidates": [
            {"name": name, "mismatches": [mismatch._asdict() for mismatch in mismatches]}
            for name, mismatches, _ in verdicts
        ],
    }
