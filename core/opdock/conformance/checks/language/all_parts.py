"""Check the forms that need two parts of the language at once, on a backend that states all of them."""

import numpy as np

from opdock.conformance.checks.language.rows import ROW, Rows, blank_rows, expect_rows, loadable
from opdock.conformance.checks.language.verdicts import check_of
from opdock.conformance.trials import Trial, expect_equal
from opdock.kernels import Block, In, InOut, Out, kernel
from opdock.plugin import LanguagePart


@kernel
def combine_parts(block: Block, x: In, y: Out, cells: InOut) -> None:
    lanes = block.lane_numbers()
    y.store((0, 0), x.load_int((1, 0), lanes != 1))
    y.scatter((1, 0), lanes, x.gather_int((1, 0), len(lanes) - lanes))
    y.store_quads((2, 0), x.load_quads((1, 0)))
    y.store_quads((3, 0), x.splat_quad((1, len(x.shape))))
    for i in block.parallel(range(3)):
        cells.atomic_max((0, 1), i)
        cells.atomic_min((1, 0), -i)
    cells.atomic_exchange((1, 1), 7)
    cells.atomic_cas((2, 0), 0, 8)


@check_of(*LanguagePart)
def all_parts_work_together(trial: Trial) -> None:
    dev, width = trial.dev, trial.dev.info.vector_width
    x = loadable(np.dtype(np.int8), 2 * ROW)[0].reshape(2, ROW)
    wanted: Rows = {
        "x.load_int((1, 0), lanes != 1)": np.where(np.arange(width) != 1, x[1, :width], 0),
        "a scatter of x.gather_int((1, 0), len(lanes) - lanes)": x[1, width:0:-1],
        "store_quads of x.load_quads((1, 0))": x[1, : 4 * width],
        "store_quads of x.splat_quad((1, len(x.shape)))": np.tile(x[1, 2:6], width),
    }
    y, cells = blank_rows(trial, len(wanted), np.int8), dev.tensor(np.zeros((3, 2), np.int32))
    dev.launch(combine_parts, dev.tensor(x), y.reshape((len(wanted), ROW)), cells)
    expect_rows(trial, y, wanted, shape=str(x.shape))
    expect_equal(cells.numpy(), [[0, 2], [-2, 7], [8, 0]], "the result of each atomic at (row, column)")
