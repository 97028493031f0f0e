import importlib.metadata
import itertools
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opdock as od
import support
from support import backends, kernels

HEALTHY = """
from opdock import plugin

class Backend(plugin.HostMemory):
    @plugin.hookimpl
    def opdock_describe(self):
        return plugin.BackendInfo(api_version=1, devices=[plugin.DeviceInfo(name="mine", memory_bytes=2**20)])
"""
module_numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install(source, name="mine"):
        module = f"plugin_{next(module_numbers)}"
        (tmp_path / f"{module}.py").write_text(source + "\nbackend = Backend()\n")
        support.install(tmp_path, module, **{name: f"{module}:backend"})
        importlib.invalidate_caches()
        return module

    return install


def with_hook(source):
    return HEALTHY + "\n    @plugin.hookimpl\n" + textwrap.indent(source, "    ")


def test_our_backends_are_found_by_entry_point():
    assert {"cpu_ref", "numba_fast"} <= importlib.metadata.entry_points(group="opdock.backends").names


@pytest.mark.parametrize(
    ("value", "name"),
    [("", "cpu_ref"), ("  ", "cpu_ref"), (" numba_fast\n", "numba_fast"), ("NUMBA-Fast", "numba_fast")],
)
def test_the_variable_is_read_at_open_as_people_type_it(monkeypatch, value, name):
    monkeypatch.setenv("OPDOCK_BACKEND", value)
    assert od.open().backend == name


def test_an_argument_overrides_the_variable(monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    assert od.open("cpu_ref").backend == "cpu_ref"


def test_a_misspelt_name_lists_the_choices():
    with pytest.raises(od.BackendError, match=r"'numba_fats'.*cpu_ref.*numba_fast"):
        od.open("numba_fats")


@pytest.mark.parametrize("arguments", [{"index": 64}, {"index": -1}, {"fallback": "never"}, {"backend": 3}])
def test_bad_arguments_to_open(arguments):
    with pytest.raises(od.ArgumentError, match=repr(*arguments.values())):
        od.open(**arguments)


def test_only_the_chosen_backend_is_imported(install):
    chosen, other = install(HEALTHY), install("raise RuntimeError('no driver')", "other")
    assert od.open("mine").info.name == "mine"
    assert chosen in sys.modules
    assert other not in sys.modules


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
        ("import sys; sys.exit(3)", "SystemExit"),
        (with_hook("def opdock_aloc(self): ..."), "opdock_aloc"),
        (with_hook("def opdock_free(self, pointer): ..."), "pointer"),
        (HEALTHY.replace("(plugin.HostMemory)", ""), "opdock_alloc, opdock_write, opdock_read"),
        (HEALTHY.replace("api_version=1", "api_version=7"), "API version 7"),
        (HEALTHY.replace("api_version=1", "api_version=1, kernel_forms=['c']"), "opdock_load_kernel"),
        (HEALTHY.replace("2**20)]", "2**20)] * 65"), "65 devices"),
        (with_hook("def opdock_describe(self): return 5"), "opdock_describe returned 5"),
        (HEALTHY.replace("2**20", "'1 GB'"), "opdock_describe returned '1 GB'.*memory_bytes"),
        (HEALTHY.replace("2**20", "2**20, cores=0"), "opdock_describe returned 0.*cores"),
        (HEALTHY.replace("devices=[", "devices=[3, "), "opdock_describe.*list of DeviceInfo"),
        (HEALTHY.replace("api_version=1", "api_version=1, kernel_forms='c'"), "opdock_describe returned 'c'"),
        *(
            (with_hook(f"def opdock_{hook}(self): return 5"), f"opdock_{hook} returned 5")
            for hook in ("scheduler", "toolchain", "observer")
        ),
        (with_hook("def opdock_open(self): raise OSError('busy')"), "opdock_open raised OSError: busy"),
    ],
)
def test_a_broken_backend_is_refused_with_its_cause(install, source, cause):
    install(source)
    with pytest.raises(od.BackendError, match=f"'mine'.*{cause}"):
        od.open("mine")
    assert od.open("cpu_ref").tensor([1]).numpy() == [1]


def with_kernels(load="lambda *_: None", prepare="launches", queue="self", wait="count"):
    return with_hook(f"def opdock_load_kernel(self): return {load}").replace(
        "api_version=1", "api_version=1, kernel_forms=['python']"
    ) + (
        f"""
    def prepare(self, launches): return {prepare}
    def create_queue(self): return {queue}
    def submit(self, batch): ...
    def wait(self, count, timeout): return {wait}
    def close(self): ...
    @plugin.hookimpl
    def opdock_scheduler(self): return {"None" if load == "5" else "self"}
"""
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (with_hook("def opdock_alloc(self): return None"), "opdock_alloc returned None"),
        (with_hook("def opdock_map(self): return 5"), "opdock_map returned 5"),
        (with_hook("def opdock_register_ops(self, registry): registry.add(5)"), "opdock_register_ops.*not 5"),
        (with_kernels(load="5"), "opdock_load_kernel returned 5"),
        (with_kernels(prepare="None"), "opdock_scheduler's prepare returned None"),
        (with_kernels(queue="5"), "opdock_scheduler's create_queue returned 5"),
        (with_kernels(wait="9"), "opdock_scheduler's wait returned 9"),
        (with_kernels(wait="True"), "opdock_scheduler's wait returned True"),
        (with_kernels(wait="plugin.Fault(0, 7, ValueError())"), "opdock_scheduler's wait returned Fault"),
    ],
)
def test_nonsense_from_a_hook_names_the_backend_and_the_hook(install, source, cause):
    def use():
        with od.open("mine", fallback="allow") as dev:
            x = dev.tensor(np.float32([1]))
            np.from_dlpack(x)
            od.ops.relu.plan(x)
            dev.launch(kernels.scale, x, x, 2.0)

    install(source)
    with pytest.raises(od.Error, match=f"'mine'.*{cause}"):
        use()


def test_two_claims_on_a_name_are_both_named(install):
    first, second = install(HEALTHY), install(HEALTHY)
    with pytest.raises(od.BackendError) as refusal:
        od.open("mine")
    assert first in str(refusal.value)
    assert second in str(refusal.value)


def test_a_plugin_that_is_installed_twice_is_one_backend(install, tmp_path):
    support.install(tmp_path, "again", mine=f"{install(HEALTHY)}:backend")
    assert od.open("mine").info.name == "mine"


def test_a_backend_that_runs_out_of_memory_itself(install):
    install(with_hook("def opdock_alloc(self): raise MemoryError"))
    with pytest.raises(od.OutOfMemoryError, match="400 bytes"):
        od.open("mine").empty(100)


def test_threads_open_and_close_at_once(install):
    module = install(with_hook("def opdock_close(self): closed.append(1)") + "\nclosed = []")

    def use(number):
        device = od.open("mine")
        value = device.tensor([number]).numpy()[0]
        with ThreadPoolExecutor(4) as closers:
            list(closers.map(lambda _: device.close(), range(4)))
        return value

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(32))) == list(range(32))
    assert len(sys.modules[module].closed) == 32


def test_a_backend_without_kernels_says_so_and_still_runs_operators():
    with od.open("bare", fallback="allow") as dev:
        x = dev.tensor(np.float32([1, 2]))
        with pytest.raises(od.UnsupportedError, match="'bare' cannot run kernel scale"):
            dev.launch(kernels.scale, x, x, 2.0)
        assert od.ops.add(x, x).numpy().tolist() == [2, 4]


def test_closing_frees_all_of_the_backends_memory():
    with od.open("opaque") as dev:
        kept = dev.empty(100)
        dev.empty(5000)
        assert len(backends.opaque.last_opened.arrays) == 2
    assert backends.opaque.last_opened.arrays == {}
    with pytest.raises(od.ArgumentError, match="closed"):
        kept.numpy()


def test_a_backend_is_closed_even_if_it_cannot_free(install):
    frees = with_hook("def opdock_free(self): calls.append('free'); raise OSError('stuck')")
    module = install(
        frees + "\n    @plugin.hookimpl\n    def opdock_close(self): calls.append('close')\ncalls = []"
    )
    dev = od.open("mine")
    dev.empty(1), dev.empty(1000)
    with pytest.raises(od.BackendError, match="stuck"):
        dev.close()
    assert sys.modules[module].calls == ["free", "free", "close"]
