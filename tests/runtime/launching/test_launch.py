"""Binaries, launches packed by hand, and every field of a launch's config."""

import json
import struct
import time

import numpy as np
import pytest

import opdock as od
import support
from support import backends, kernels

BIG_KEY = 10000000000000000021


@pytest.fixture
def look_up(dev):
    return dev.load([kernels.look_up]).function("look_up")


def test_functions_are_found_by_name_and_by_exact_key(dev):
    binary = dev.load({0: kernels.fill, BIG_KEY: kernels.scale})
    assert binary.function(BIG_KEY) is binary.function("scale")
    assert (binary.function(0).name, binary.function("scale").slots) == ("fill", {"x": 0, "y": 16})
    for unknown in ("scal", BIG_KEY - 1, BIG_KEY - 2**64, None):
        with pytest.raises(od.ArgumentError, match=f"0 functions for {unknown!r}.*{BIG_KEY}: scale"):
            binary.function(unknown)
    for bad in ({-1: kernels.fill}, {2**64: kernels.fill}, [], kernels.fill, [print]):
        with pytest.raises(od.ArgumentError, match="unsigned 64-bit"):
            dev.load(bad)


def test_host_arguments_are_copied_at_the_call_with_their_placeholders_data(dev, look_up):
    y, gate = dev.empty(4, np.int64), od.Notify()
    args = bytearray(look_up.layout.pack(0, 3, 0, 4, 100) + bytes([1, 2, 3]))
    sent = bytes(args)
    dev.default_stream.wait(gate)
    look_up.launch(
        args, block_dim=2, tensors={16: y}, placeholders=[od.Placeholder(0, look_up.layout.size, np.uint8)]
    )
    assert args == sent
    args[:] = bytes(len(args))
    dev.stream().signal(gate)
    assert y.numpy().tolist() == [101, 102, 103, 101]


def test_device_arguments_are_read_when_the_kernel_runs(dev, look_up):
    args, y, stream = dev.tensor([0, 1, 0, 2, 0]), dev.tensor([0, 0]), dev.stream()
    with stream.capture() as graph:
        dev.launch(kernels.count_blocks, args[4:], block_dim=10, stream=stream)
        look_up.launch(args, block_dim=2, tensors={0: dev.tensor([5]), 16: y}, stream=stream)
    for wanted in (15, 25):
        graph.run()
        assert y.numpy().tolist() == [wanted] * 2
    dev.copy(args[3:4], [3])
    graph.run()
    with pytest.raises(od.ArgumentError, match="count of 3; give one from 0 to 2"):
        y.numpy()


def test_a_kernel_with_device_arguments_fails_like_any_other(dev):
    function, x, y = dev.load([kernels.positive_copy]).function(0), dev.tensor([0]), dev.tensor([0])
    function.launch(dev.tensor([0, 1, 0, 1]), block_dim=1, tensors={0: x, 16: y})
    with pytest.raises(od.LaunchError, match="not positive"):
        y.numpy()
    dev.copy(x, [4])
    function.launch(dev.tensor([0, 1, 0, 1]), block_dim=1, tensors={0: x, 16: y})
    assert y.numpy() == [4]


@pytest.mark.parametrize(
    ("words", "placeholders", "message"),
    [
        ([0, 1, 0, 2], [(0, 0)], "32 bytes of arguments"),
        ([0, 1, 0, 2, 0, 7], [], "fill each"),
        ([0, 1, 0, 2, 0, 7], [(0, 40), (0, 40)], "fill each"),
        ([0, 1, 0, 2, 0, 7], [(4, 40)], r"slot of an od\.In"),
        ([0, 1, 0, 2, 0, 7], [(0, 44)], "multiple of 8"),
        ([0, 1, 0, 2, 0, 7], [(0, 56)], "within the 48 bytes"),
        ([0, 2, 0, 2, 0, 7], [(0, 40)], "count of 2"),
        ([0, 1, 0, -1, 0, 7], [(0, 40)], "count of -1"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(dev, look_up, words, placeholders, message):
    args, inline = struct.pack(f"<{len(words)}q", *words), [od.Placeholder(*item) for item in placeholders]
    with pytest.raises(od.ArgumentError, match=message):
        look_up.launch(args, block_dim=1, tensors={16: dev.empty(2)}, placeholders=inline)


def test_placeholders_need_host_arguments(dev, look_up):
    with pytest.raises(od.ArgumentError, match="as bytes"):
        look_up.launch(
            dev.empty(12), block_dim=1, tensors={16: dev.empty(2)}, placeholders=[od.Placeholder(0, 40)]
        )


def test_a_batch_launch_starts_only_when_its_cores_are_free_and_then_on_all_at_once(monkeypatch, real):
    monkeypatch.setenv("OPDOCK_THREADS", "4")
    with od.open(real.backend) as dev:
        arrived, normal, stream = dev.tensor([0]), dev.tensor([0]), dev.stream()
        seen = np.from_dlpack(arrived)
        with support.blocked(dev, block_dim=4):
            dev.launch(
                kernels.meet,
                arrived,
                block_dim=4,
                stream=stream,
                config=od.LaunchConfig(schedule_mode="batch"),
            )
            dev.launch(kernels.count_blocks, normal, block_dim=4, stream=dev.stream())
            assert normal.numpy() == [4]
            with pytest.raises(od.TimeoutError):
                stream.synchronize(timeout=0.1)
            assert seen == [0]
        assert arrived.numpy() == [4]


def test_local_memory_size_is_each_blocks_budget(dev):
    y, config = dev.empty(1, np.int64), od.LaunchConfig(local_memory_size=1000)
    dev.launch(kernels.use_local, y, 1001)
    assert y.numpy() == [dev.info.local_memory_bytes]
    dev.launch(kernels.use_local, y, 1000, config=config)
    assert y.numpy() == [1000]
    dev.launch(kernels.use_local, y, 1001, config=config)
    with pytest.raises(od.Error, match="asks for 1001 bytes, with 1000 of 1000 left"):
        y.numpy()
    with pytest.raises(od.ArgumentError, match="at most 1048576"):
        dev.launch(kernels.use_local, y, 1, config=od.LaunchConfig(local_memory_size=2**20 + 1))


def test_a_block_offset_splits_one_grid_over_launches(dev):
    seen, y = dev.tensor([0] * 6), dev.tensor([0] * 10)
    dev.launch(kernels.describe_block, seen, block_dim=3, config=od.LaunchConfig(block_offset=2))
    assert seen.numpy().tolist() == [0, 0, 5, 5, 5, 0]
    for value, offset, blocks in [(1, 0, 2), (2, 2, 3)]:
        dev.launch(
            kernels.fill,
            y,
            value,
            block_dim=blocks,
            config=od.LaunchConfig(block_offset=offset, total_blocks=5),
        )
    assert y.numpy().tolist() == [1] * 4 + [2] * 6
    with pytest.raises(od.ArgumentError, match="reach 3"):
        dev.launch(kernels.fill, y, 0, block_dim=3, config=od.LaunchConfig(total_blocks=2))
    with pytest.raises(od.ArgumentError, match="tiling chooses"):
        od.ops.relu(y, config=od.LaunchConfig(block_offset=1))


def test_a_timeout_acts_at_the_end_of_a_block(real):
    with support.blocked(real, block_dim=1000, timeout=0.01) as (_, started):
        time.sleep(0.05)
    with pytest.raises(od.TimeoutError, match=r"held_blocks failed: .* 0\.01 s") as overrun:
        real.synchronize()
    assert (overrun.value.code, started[0] <= real.info.cores) == (507014, True)
    with support.blocked(real, block_dim=1000, timeout=0) as (count, _):
        time.sleep(0.05)
    assert count.numpy() == [1000]


def test_engine_and_prefetch_reach_the_backend():
    with od.open("opaque") as dev:
        for config in (None, od.LaunchConfig(engine=od.Engine.VECTOR, prefetch=False)):
            dev.launch(kernels.fill, dev.empty(1), 0, config=config)
        dev.synchronize()
        seen = [(config.engine, config.prefetch) for config in backends.opaque.last_opened.configs]
    assert seen == [(od.Engine.CUBE, True), (od.Engine.VECTOR, False)]


@pytest.mark.parametrize(
    "field",
    [
        {"schedule_mode": 2},
        {"engine": "gpu"},
        {"local_memory_size": -1},
        {"block_offset": 2**32},
        {"timeout": -1},
        {"timeout": 32768},
        {"dump": "yes"},
    ],
)
def test_a_config_is_checked_when_it_is_made(field):
    with pytest.raises(od.ArgumentError, match="{} is {!r}".format(*next(iter(field.items())))):
        od.LaunchConfig(**field)


MARKED = od.LaunchConfig(dump=True)


def opened(path):
    with np.load(path) as archive:
        arrays = {name: archive[name] for name in archive}
    return json.loads(arrays.pop("header").item()), {name: array.tolist() for name, array in arrays.items()}


def test_a_dump_holds_the_marked_launches_inputs_before_and_outputs_after(dev, tmp_path):
    x, y = dev.tensor([[1], [2]]), dev.tensor([[0], [1]])
    dev.launch(kernels.fill, dev.empty(1), 0, config=MARKED)
    with dev.dump(tmp_path / "new") as files:
        site = support.next_line()
        dev.launch(kernels.fold_in, x, y, 0, config=MARKED)
        dev.launch(kernels.fill, x, 0)
        dev.memset(y, 0)
        od.ops.unique(dev.tensor([7, 7]), config=MARKED)
    dev.launch(kernels.fill, x, 0, config=MARKED)
    dev.synchronize()
    assert sorted((tmp_path / "new").iterdir()) == files
    (header, arrays), (_, of_unique) = map(opened, files)
    assert arrays == {"input_x": [[1], [2]], "input_y": [[0], [1]], "output_y": [[1], [33]]}
    assert (header["format_version"], header["name"], header["launched_at"]) == (1, "fold_in", site)
    assert of_unique == {
        "input_0": [7, 7],
        "output_0": [7],
        "output_1": [0],
        "output_2": [0, 0],
        "output_3": [2],
    }


def test_a_dump_of_statistics_alone_keeps_earlier_files(dev, tmp_path):
    x = dev.tensor(np.float32([1, -3, np.nan, np.inf, np.inf, -np.inf]))
    for mode in ("input", "output"):
        with dev.dump(tmp_path, mode=mode, data="stats"):
            od.ops.relu(x, config=MARKED)
    (first, arrays), (second, _) = map(opened, sorted(tmp_path.iterdir()))
    described = {"dtype": "float32", "shape": [6], "format": "ND", "nbytes": 24, "count": 6}
    values = {"min": -3, "max": 1, "mean": -1, "nan": 1, "neg_inf": 1, "pos_inf": 2}
    assert (first["tensors"], arrays, list(second["tensors"])) == (
        {"input_0": described | values},
        {},
        ["output_0"],
    )


@pytest.mark.parametrize("name", ["../../up", "/absolute", "a\\b\0c\n", "é" * 500, ".."])
def test_an_operators_name_cannot_steer_its_dump(tmp_path, name):
    folder = tmp_path / "a" / "b"
    with od.open() as dev, dev.dump(folder) as files:
        od.operator(name, shape=lambda x: x)(lambda x: x)(dev.tensor([1]), config=MARKED)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == files
    assert (files[0].parent, opened(files[0])[0]["name"]) == (folder, name)


def test_a_dump_needs_a_folder(dev, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(od.ArgumentError, match="writable folder"), dev.dump(tmp_path / "file"):
        pass


def test_a_marked_call_is_dumped_though_its_output_is_empty(dev, tmp_path):
    with dev.dump(tmp_path) as files:
        od.ops.slice(dev.tensor([1, 2]), starts=(0,), stops=(0,), config=od.LaunchConfig(dump=True))
    assert [np.load(file)["input_0"].tolist() for file in files] == [[1, 2]]
