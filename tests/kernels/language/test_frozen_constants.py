"""A kernel's digest names its binaries, so constants that act differently must give different digests."""

import enum
import math
import struct

import numpy as np

import opdock as od


class Rounded(float):
    def __repr__(self):
        return f"{self:.1f}"


def one_of(value):
    return enum.Enum("Setting", {"CHOSEN": value}, type=type(value)).CHOSEN


def storing(constant):
    @od.kernel
    def store(block: od.Block, y: od.Out) -> None:
        y[0] = constant

    return store


def nan_with(payload):
    return struct.unpack("<d", struct.pack("<Q", 0x7FF8 << 48 | payload))[0]


def test_constants_that_differ_give_digests_that_differ():
    scalars = [
        0,
        0.0,
        -0.0,
        False,
        1,
        1.0,
        True,
        math.nan,
        -math.nan,
        nan_with(1),
        Rounded(0.11),
        Rounded(0.12),
    ]
    long = (0,) * 2000
    constants = [
        *scalars,
        *((value,) for value in scalars),
        *((math.nan, -math.nan), (-math.nan, math.nan), (*long, 1, *long), (*long, 2, *long)),
        *(np.float32(0.1), 0.1, one_of(2), one_of(3), one_of(2.5), one_of("a"), "b"),
        *(np.float16, np.float32),
    ]
    digests = [storing(constant).code().digest for constant in constants]
    assert len(set(digests)) == len(constants)


def test_equal_constants_share_a_digest():
    assert (
        len({storing(each).code().digest for each in (2.5, np.float32(2.5), Rounded(2.5), one_of(2.5))}) == 1
    )


def test_each_backend_stores_the_very_constant(real):
    y = real.empty(1, np.float64)
    for constant in (math.nan, -math.nan, Rounded(0.11), Rounded(0.12)):
        real.launch(storing(constant), y)
        assert y.numpy().tobytes() == struct.pack("d", constant)


def test_a_keyword_default_that_is_changed_in_place_is_seen():
    def helper(*, value=1):
        return value

    @od.kernel
    def store(block: od.Block, y: od.Out) -> None:
        y[0] = helper()

    with od.open("cpu_ref") as dev:
        y = dev.empty(2)
        dev.launch(store, y[:1])
        helper.__kwdefaults__["value"] = 2
        dev.launch(store, y[1:])
        assert y.numpy().tolist() == [1, 2]
