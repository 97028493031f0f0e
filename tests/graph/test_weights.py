"""Weights are mapped from a large file, packed once, and stored in bfloat16 where that loses nothing."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

DENSE = "(float[n,d] x) => (float[] y) { p = MatMul(x, w)  y = Add(p, b) }"


def exact(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(("depth", "columns"), [(200, 100), (577, 67), (3300, 16)])
def test_weights_that_are_exact_in_bfloat16_take_half_the_room_and_give_the_same_bits(depth, columns):
    w, results, sizes = exact(normal(depth, columns + 1)), [], []
    for last in (1, 1 + 2**-20):  # the last column alone decides how all are stored
        w[-1, -1] = last
        with od.open("numba_fast", fallback="error") as device:
            model = opdock.onnx.load(graphs.model_from(DENSE, w=w, b=normal(columns + 1)), device)
            model.run({"x": normal(0, depth)})
            sizes.append(device.memory_stats().allocated)
            results.append([model.run({"x": normal(rows, depth)})["y"] for rows in (1, 2, 7, 100)])
    assert sizes[0] < 0.6 * sizes[1]
    for narrow, wide in zip(*results, strict=True):
        np.testing.assert_array_equal(narrow[:, :-1], wide[:, :-1])
        assert_close(narrow, normal(len(narrow), depth) @ w + normal(columns + 1), 1e-5)


def test_a_large_table_that_is_exact_in_bfloat16_takes_half_the_room(real):
    table = exact(normal(2**14, 64))
    table[5, :3] = -0.0, np.inf, 2.0**-130
    model = opdock.onnx.load(
        graphs.model_from("(int64[n] i) => (float[] y) { y = Gather(w, i) }", w=table), real
    )
    assert model.run({"i": [5, -1]})["y"].tobytes() == table[[5, -1]].tobytes()
    assert real.memory_stats().allocated < 0.6 * table.nbytes


@pytest.fixture(params=[False, True], ids=["inside", "external"])
def large_file(request, tmp_path):
    """Yield the path of a model whose file is large enough to be mapped, and its weights."""
    w = normal(2048, 2050)
    proto = graphs.model_from(DENSE, w=w, b=np.zeros(2050, "f4"))
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=request.param)
    return path, w


def assert_multiplies(model, w, rows):
    x = normal(rows, len(w))
    assert_close(model.run({"x": x})["y"], x @ w, 1e-5)


def test_a_mapped_file_may_be_removed_or_replaced(real, large_file):
    path, w = large_file
    model = opdock.onnx.load(path, real)
    for each in [*path.parent.iterdir()]:
        each.unlink()
        each.write_bytes(b"another file")
    assert_multiplies(model, w, 2)


def test_a_file_that_is_written_over_never_gives_wrong_results(real, large_file):
    path, w = large_file
    has_run, has_not = opdock.onnx.load(path, real), opdock.onnx.load(path, real)
    assert_multiplies(has_run, w, 2)
    for each in path.parent.iterdir():
        each.write_bytes(b"")
    for rows in (2, 5, 1):
        assert_multiplies(has_run, w, rows)
    with pytest.raises(od.ModelError, match="was written to after the model was loaded"):
        assert_multiplies(has_not, w, 2)


def test_a_file_that_is_written_over_with_its_size_and_time_kept_is_noticed(real, large_file):
    path, w = large_file
    model, largest = opdock.onnx.load(path, real), max(path.parent.iterdir(), key=os.path.getsize)
    status = largest.stat()
    largest.write_bytes(largest.read_bytes().replace(w.tobytes(), (-w).tobytes()))
    os.utime(largest, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(od.ModelError, match="was written to"):
        assert_multiplies(model, w, 2)


def test_the_weights_stay_when_the_limit_drops_every_graph(real, large_file):
    path, w = large_file
    assert_multiplies(model := opdock.onnx.load(path, real, cache_bytes=0), w, 2)
    for each in path.parent.iterdir():
        each.write_bytes(b"")
    with pytest.raises(od.ArgumentError):
        model.run({"x": normal(2, 3)})
    assert_multiplies(model, w, 2)


def test_once_packed_the_originals_take_no_memory(large_file):
    path, w = large_file

    def mapped_here():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return [line for line in maps if str(path.parent) in line]

    with od.open("numba_fast") as device:
        model = opdock.onnx.load(path, device)
        for rows in (1, 3):
            assert_multiplies(model, w, rows)
        assert not mapped_here()
        assert w.nbytes <= device.memory_stats().reserved < 1.2 * w.nbytes
        x = normal(2, len(w))
        assert_close(model.run_formulas({"x": x})["y"], x @ w, 1e-5)
