"""The store of loaded binaries, seen through a backend that logs what it loads."""

import gc
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
import support
from opdock.kernels import KernelTask
from opdock.plugin import Magic
from support import graphs, kernels
from support.backends import watched

RELU, EXP = "opdock_relu_0", "opdock_exp_0"
X = {"x": np.float32([-1, 2])}


@pytest.fixture
def dev():
    with od.open("watched", fallback="error") as device:
        watched.log.clear()
        watched.refused = ""
        yield device


@pytest.fixture(scope="module")
def tasks():
    """Binaries are values, so those of a device that has closed serve any other."""
    with od.open("numba_fast") as device:
        x = device.empty(3)
        return [op.plan(x).tasks[0] for op in (od.ops.relu, od.ops.exp, od.ops.sqrt)]


def events():
    return [entry[:2] for entry in watched.log]


def changed(task, **fields):
    return replace(task, binaries=(replace(task.binaries[0], **fields),))


def load(dev, body):
    model = opdock.onnx.load(graphs.model_from(f"(float[2] x) => (float[] y) {{ {body} }}"), dev)
    model.run(X)
    return model


def test_two_models_load_a_binary_once_and_it_goes_with_the_last(dev):
    first, second = load(dev, "y = Relu(x)"), load(dev, "t = Relu(x) u = Flatten(t) y = Exp(u)")
    assert events() == [("load", RELU), ("load", EXP)]
    assert [held.references for held in dev.binaries] == [2, 1]
    for _ in range(2):
        second.close()
    assert events()[2:] == [("unload", EXP)]
    with pytest.raises(od.ArgumentError, match="model is closed"):
        second.run(X)
    assert first.run(X)["y"].tolist() == [0, 2]
    del first
    assert (dev.binaries, events()[3:]) == ([], [("unload", RELU)])


def test_a_plan_and_a_graph_hold_their_binaries(dev):
    x, stream = dev.tensor(X["x"]), dev.stream()
    plan = od.ops.relu.plan(x)
    with stream.capture() as graph:
        y = od.ops.exp(x, stream=stream)
    dev.clear_plan_cache()
    assert [held.references for held in dev.binaries] == [1, 0]
    graph.run(stream)
    np.testing.assert_allclose([plan.run().numpy(), y.numpy()], [[0, 2], np.exp([-1, 2])], rtol=1e-6)
    del plan, graph
    assert dev.binaries == []


def test_nothing_is_unloaded_under_queued_work(dev):
    x = dev.tensor(X["x"])
    with support.blocked(dev):
        y = od.ops.relu(x)
        dev.clear_plan_cache()
        assert [held.references for held in dev.binaries] == [0, 0]
        assert "unload" not in dict(events())
    assert y.numpy().tolist() == [0, 2]
    dev.synchronize()
    assert ("unload", RELU) in events()


def test_a_failure_keeps_its_message_when_its_binary_is_gone(dev):
    y = dev.empty(1, np.float64)
    dev.launch(kernels.positive_copy, dev.tensor([-1.0]), y)
    while dev.binaries:
        dev.clear_plan_cache()
    with pytest.raises(od.LaunchError, match="not positive"):
        y.numpy()


def test_closing_the_device_unloads_what_is_still_held(dev, tasks):
    handle = od.KernelHandle(dev)
    handle.register(tasks[0])
    dev.close()
    handle.clean()
    assert events() == [("load", RELU), ("unload", RELU)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_address_is_code_until_the_binary_goes(dev):
    def is_code(address):
        spans = [
            line.split()[0].split("-")
            for line in Path("/proc/self/maps").read_text().splitlines()
            if " r-xp " in line
        ]
        return any(int(low, 16) <= address < int(high, 16) for low, high in spans)

    @od.kernel
    def unique(block: od.Block, y: od.Out) -> None:
        y[0] = 31337

    dev.launch(unique, dev.empty(1, np.int64))
    dev.synchronize()
    handle, task = od.KernelHandle(dev), KernelTask("mine", (dev.binaries[0].binary,))
    with pytest.raises(od.ArgumentError, match="not registered"):
        handle.entry_points(task, 0)
    handle.register(task)
    del unique
    gc.collect()
    ((address, prefetch_count),) = handle.entry_points(task, "unique")
    assert (is_code(address), prefetch_count, handle.entry_points(task, 0)) == (True, 1, [(address, 1)])
    with pytest.raises(od.ArgumentError, match="no function 5"):
        handle.entry_points(task, 5)
    handle.clean()
    assert not is_code(address)
    with pytest.raises(od.ArgumentError, match="not registered"):
        handle.entry_points(task, 0)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.none() | st.lists(st.integers(0, 2), max_size=3)), max_size=12)
)
def test_counts_follow_a_model_of_them(dev, tasks, actions):
    handles, tallies = [od.KernelHandle(dev) for _ in range(3)], [Counter() for _ in range(3)]
    for who, which in [*actions, (0, None), (1, None), (2, None)]:
        before, logged = set(sum(tallies, Counter())), len(watched.log)
        if which is None:
            handles[who].clean()
            tallies[who].clear()
        else:
            handles[who].register(*(tasks[i] for i in which))
            tallies[who].update(tasks[i].binaries[0].id for i in which)
        total = sum(tallies, Counter())
        assert len(watched.log) - logged == len(before ^ set(total))
        assert {held.key.id: held.references for held in dev.binaries} == total
        assert {held.key.id: held.references for held in handles[who].binaries} == tallies[who]


def test_threads_that_register_together_load_once(dev, tasks):
    handles = [od.KernelHandle(dev) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda handle: handle.register(*tasks), handles))
    assert (len(watched.log), [held.references for held in dev.binaries]) == (3, [16] * 3)


def test_the_key_is_the_id_the_prefix_and_the_atomic_flag(dev, tasks):
    handle, (binary,) = od.KernelHandle(dev), tasks[0].binaries
    handle.register(
        KernelTask("a", (binary,), atomic_cleans=(binary,)),
        KernelTask("b", (binary,)),
        KernelTask("c", (binary,), prefix="_mix_aic"),
        KernelTask("d", (binary,), core_type=od.CoreType.AI_CPU),
    )
    assert [(*held.key, held.references) for held in dev.binaries] == [
        (binary.id, "", False, 2),
        (binary.id, "_atomic", True, 1),
        (binary.id, "_mix_aic", False, 1),
    ]
    assert [entry[2] for entry in watched.log] == [Magic.ELF_AIVEC, Magic.ELF_AIVEC, Magic.ELF_AICUBE]
    assert watched.log[0][3] == binary.metadata == "relu(x: float32, y: float32)"


def test_without_an_id_nothing_is_shared_between_ops_or_models(dev, tasks):
    relu, exp = (changed(task, id="") for task in tasks[:2])
    first, second = od.KernelHandle(dev), od.KernelHandle(dev)
    first.register(replace(relu, prefix="_mix_aiv"), replace(exp, prefix="_mix_aiv"), relu, relu)
    second.register(relu)
    assert [(*held.key.id[1:3], held.references) for held in dev.binaries] == [
        (first.model_id, "Relu", 1),
        (first.model_id, "Exp", 1),
        (first.model_id, "Relu", 2),
        (second.model_id, "Relu", 1),
    ]


def other_machine(image):
    return image[:18] + b"\xf3\x00" + image[20:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda task, held: changed(task, id=held.binaries[0].id), "differs from .* same key"),
        (lambda task, _: changed(task, magic=0xABCEED50), "the magic"),
        (lambda task, _: changed(task, magic=Magic.ELF_AICPU), "that of a host kernel"),
        (lambda task, _: changed(task, image=b"text"), "not a whole ELF"),
        (lambda task, _: changed(task, image=task.binaries[0].image[:-9]), "not a whole ELF"),
        (lambda task, _: changed(task, image=other_machine(task.binaries[0].image)), "another CPU"),
        (lambda task, held: changed(task, image=held.binaries[0].image), "does not link"),
        (lambda task, _: changed(task, target=replace(task.binaries[0].target, abi="vax/1")), "ABI 'vax/1'"),
        (lambda task, _: replace(task, prefix="_mine"), "the prefix '_mine'"),
        (lambda task, _: replace(task, is_sliced=True), "its body and its tail"),
        (lambda task, _: replace(task, binaries=task.binaries[0]), "not a KernelBinary"),
        (lambda task, _: replace(task, binaries=(None,)), "not a KernelBinary"),
        (lambda task, _: setattr(watched, "refused", "opdock_sqrt_0") or task, "'watched'.*no room for code"),
    ],
)
def test_a_failed_registration_leaves_nothing_behind(dev, tasks, spoil, message):
    handle = od.KernelHandle(dev)
    handle.register(tasks[0])
    before = dev.binaries
    with pytest.raises(od.Error, match=message) as raised:
        handle.register(tasks[0], tasks[1], spoil(tasks[2], tasks[0]))
    assert dev.binaries == handle.binaries == before, raised
    assert events()[1:] in ([], [("load", EXP), ("unload", EXP)])
    watched.refused = ""
    handle.register(*tasks)
    assert [held.references for held in dev.binaries] == [2, 1, 1]


def test_a_held_binary_can_be_launched_with_the_dtypes_it_was_built_for(dev, tasks):
    kernel, y = tasks[0].binaries[0].kernel("relu"), dev.empty(2)
    scalars = 0.0, 0.0, 0
    dev.launch(kernel, dev.tensor(X["x"]), y, *scalars)
    assert y.numpy().tolist() == [0, 2]
    with pytest.raises(od.ArgumentError, match=r"x of kernel relu is float64.*built for float32"):
        dev.launch(kernel, dev.tensor([1.0, 2.0]), y, *scalars)
    with od.open("cpu_ref") as other:
        with pytest.raises(od.UnsupportedError, match="cannot run kernel relu"):
            other.launch(kernel, other.empty(2), other.empty(2), *scalars)
        with pytest.raises(od.UnsupportedError, match="not for backend 'cpu_ref'"):
            od.KernelHandle(other).register(tasks[0])
