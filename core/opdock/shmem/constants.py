"""Define OpenSHMEM's constants, under shmem4py's names."""

import enum
from typing import Any

MAJOR_VERSION, MINOR_VERSION = 1, 5
VENDOR_STRING = "opdock"


class THREAD(enum.IntEnum):
    """The levels of thread support. opdock always gives `MULTIPLE`."""

    SINGLE = 0
    FUNNELED = 1
    SERIALIZED = 2
    MULTIPLE = 3


class CTX(enum.IntFlag):
    """The options of a context, which promise how it will be used. opdock needs none of them."""

    PRIVATE = 1
    SERIALIZED = 2
    NOSTORE = 4


class MALLOC(enum.IntFlag):
    """The hints for an allocation, which say how it will be used. opdock needs none of them."""

    ATOMICS_REMOTE = 1
    SIGNAL_REMOTE = 2


class SIGNAL(enum.IntEnum):
    """The ways in which a put updates its signal."""

    SET = 0
    ADD = 1


class AMO(enum.StrEnum):
    """The atomic memory operations that `atomic_op` takes."""

    SET = "set"
    INC = "inc"
    ADD = "add"
    AND = "and"
    OR = "or"
    XOR = "xor"


class OP(enum.StrEnum):
    """The operations that `reduce` takes."""

    AND = "and"
    OR = "or"
    XOR = "xor"
    MAX = "max"
    MIN = "min"
    SUM = "sum"
    PROD = "prod"


class CMP(enum.IntEnum):
    """The comparisons of a wait or a test. A call also takes a name such as "eq", or "==" and the like."""

    EQ = 0
    NE = 1
    GT = 2
    GE = 3
    LT = 4
    LE = 5

    @property
    def symbol(self) -> str:
        """The comparison as Python writes it, such as ">="."""
        return ("==", "!=", ">", ">=", "<", "<=")[self]

    @classmethod
    def _missing_(cls, value: Any) -> "CMP | None":
        spelled = value.upper() if isinstance(value, str) else None
        return next((each for each in cls if spelled in (each.name, each.symbol)), None)


THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = THREAD
CTX_PRIVATE, CTX_SERIALIZED, CTX_NOSTORE = CTX
MALLOC_ATOMICS_REMOTE, MALLOC_SIGNAL_REMOTE = MALLOC
SIGNAL_SET, SIGNAL_ADD = SIGNAL
AMO_SET, AMO_INC, AMO_ADD, AMO_AND, AMO_OR, AMO_XOR = AMO
OP_AND, OP_OR, OP_XOR, OP_MAX, OP_MIN, OP_SUM, OP_PROD = OP
CMP_EQ, CMP_NE, CMP_GT, CMP_GE, CMP_LT, CMP_LE = CMP
