"""The operator machinery: op types, definitions, packages, selection and plans."""

from opdock.kernels.binaries.files import BIN_SUFFIX, JSON_SUFFIX, list_files, read_file
from opdock.operators.op_types import INVALID_OP_TYPE_ID, OP_TYPES, ConfigNameDict, OpTypeDict

__all__ = [
    "BIN_SUFFIX",
    "INVALID_OP_TYPE_ID",
    "JSON_SUFFIX",
    "OP_TYPES",
    "ConfigNameDict",
    "OpTypeDict",
    "list_files",
    "read_file",
]
