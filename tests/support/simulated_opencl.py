"""A program that runs kernels on a device with several work-items, for Oclgrind to watch."""

import sys
import warnings

import hypothesis
import numpy as np
from hypothesis import strategies as st

import opdock as od
from opdock.kernels.emit import functions, statements
from support import assert_close, drawn_kernels
from support.operator_calls import arrays_for, calls


def run_the_library(dev, op_types=None):
    random = np.random.default_rng(0)
    for op, shapes, attrs in calls(dev.info.vector_width):
        arrays = arrays_for(shapes, np.float32, random)
        try:
            wanted = op.formula(*arrays, **attrs)
        except od.ArgumentError:  # the operator takes no floats
            continue
        if op_types is None or op.op_type in op_types:
            results = op(*(x if x is None else dev.tensor(x) for x in arrays), **attrs), wanted
            for got, each in zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True):
                assert_close(
                    got.numpy().astype(float), each.astype(float), 2**-7 if each.itemsize == 2 else 1e-4
                )


def run_random_kernels(dev, count):
    @hypothesis.settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @hypothesis.given(drawn_kernels.sources(has_library_math=False), st.integers(0, 99))
    def agree(source, seed):
        hypothesis.note(source)
        drawn_kernels.assert_agreement((interpreter, dev), source, seed)

    warnings.simplefilter("ignore", SyntaxWarning)
    with od.open("cpu_ref") as interpreter:
        assert interpreter.info.vector_width == dev.info.vector_width
        agree()


if __name__ == "__main__":
    with od.open("opencl", fallback="error") as device:
        print(device.info.name)
        if sys.argv[1] == "library":
            run_the_library(device)
        elif sys.argv[1] == "random":
            run_random_kernels(device, int(sys.argv[2]))
        else:
            functions.BARRIER = statements.BARRIER = ""
            run_the_library(device, ["Attention"])
