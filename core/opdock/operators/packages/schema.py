"""Model the JSON files of a package, with CANN's field names, as loosely as the files in use need."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, StringConstraints, model_validator

from opdock.kernels.binaries.manifest import ArgumentRecord, Symbol, TargetRecord, TilingKey
from opdock.kernels.binaries.records import Record
from opdock.operators.packages.dtypes import canonical_dtype

MAX_INPUTS = 32
ANY_RANK = [-2]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _tensors(slot: Any) -> Any:
    """Return the tensors of a slot, which JSON gives as one tensor, a list of them, or null."""
    return [
        item
        for item in _as_list(slot)
        if item is not None and not (isinstance(item, dict) and item.get("type") == "null")
    ]


Dtype = Annotated[str, AfterValidator(canonical_dtype)]
Format = Annotated[
    str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^\s*[A-Za-z0-9_]+\s*$")
]
Texts = Annotated[list[str], BeforeValidator(_as_list)]


class TensorRecord(Record):
    dtype: Dtype
    format: Format = "ND"
    shape: list[int] = Field(default=ANY_RANK)
    param_type: str = Field("required", validation_alias=AliasChoices("paramType", "param_type"))
    dtype_match_mode: str | None = None
    dtype_for_bin_query: list[Dtype] | None = None
    format_for_bin_query: list[Format] | None = None


Slot = Annotated[list[TensorRecord], BeforeValidator(_tensors)]


class AttrRecord(Record):
    name: str = ""
    value: Any = None


class BinInfo(Record):
    json_file_path: str | None = None


class Entry(Record):
    """One binary of an operator, and the calls that it serves."""

    bin_info: BinInfo | None = None
    inputs: list[Slot] = Field(default=[], max_length=MAX_INPUTS)
    outputs: list[Slot] = Field(default=[])
    attrs: list[AttrRecord] | None = None
    impl_mode: str | None = None
    deterministic: Annotated[
        Literal["true", "false", "ignore"], BeforeValidator(lambda flag: str(flag).lower())
    ] = "ignore"
    simplified_key_mode: int | None = None
    simplified_key: Texts = Field(default=[])
    optional_input_mode: str | None = None
    optional_output_mode: str | None = None
    dynamic_param_mode: str | None = None

    @property
    def path(self) -> str:
        """The path of the entry's kernel JSON, or "" if it has none and is skipped."""
        return (self.bin_info and self.bin_info.json_file_path) or ""


class OpConfig(Record):
    bin_list: list[Entry]


class IndexedBinary(Record):
    bin_path: str
    simplified_key: Texts = Field(default=[])


class IndexedOp(Record):
    binary_list: list[IndexedBinary] = Field(default=[])
    static_list: list[IndexedBinary] = Field(default=[])


class OpFile(Record):
    value: str


class OpInfo(Record):
    op_file: OpFile | None = None


class InitialValue(Record):
    dtype: str | None = None
    init_value: int | float | None = None

    @property
    def value(self) -> float:
        return 0 if self.dtype is None or self.init_value is None else self.init_value


def _initial_value(item: Any) -> Any:
    """Read the older form too: 1 for a buffer that starts from zero, and 0 for one that does not."""
    return ({} if item else None) if isinstance(item, int) else item


Fills = list[Annotated[InitialValue | None, BeforeValidator(_initial_value)]]


class KernelItem(Record):
    kernel_name: str
    tiling_key: TilingKey = 0
    magic: str | None = None
    parameters: Fills | None = None

    @model_validator(mode="before")
    @classmethod
    def _key_from_name(cls, item: Any) -> Any:
        suffix = str(item.get("kernelName")).rpartition("_")[2] if isinstance(item, dict) else ""
        return {"tilingKey": suffix, **item} if suffix.isdecimal() else item


class Workspace(Record):
    size: list[int] = Field(default=[])


class KernelJson(Record):
    """The description of a binary."""

    bin_file_name: str = ""
    kernel_name: str = ""
    magic: str | None = None
    core_type: str | None = None
    block_dim: int = -1
    kernel_list: list[KernelItem] = Field(default=[])
    workspace: Workspace | None = None
    parameters: Fills | None = None
    sha256: str | None = Field(None, alias="sha256")


class BuiltKernelItem(KernelItem):
    kernel_name: Symbol
    source_name: str
    source_id: str
    arguments: list[ArgumentRecord]


class CompileInfo(Record):
    target: TargetRecord
    metadata: str
    source_digest: str
    tiling: int = Field(ge=0)
    """The index, among the operator's implementations in the host code, of the one that was built."""
    builder: str | None = None
    """The versions of opdock and Python that built it. The first release did not record them."""


class BuiltKernelJson(KernelJson):
    """A kernel JSON with the fields that opdock adds, so that it can run the binary."""

    compile_info: CompileInfo
    kernel_list: list[BuiltKernelItem] = Field(min_length=1)  # type: ignore[assignment]
