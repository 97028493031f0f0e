"""What `torch.compile(backend="opdock")` promises beyond each operator's values."""

import copy
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import opdock as od
import opdock.torch
import support

pytestmark = pytest.mark.extras


@pytest.fixture
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


def compiled(function, device, **options):
    return torch.compile(function, backend="opdock", options={"device": device}, **options)


def network(width=24):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 5)).eval()


def launched(device, function, *args):
    with device.profile() as profile:
        function(*args)
    return [record.name for record in profile.records]


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_the_entry_point_runs_on_the_chosen_backend(backend):
    program = """if True:
        import sys, torch
        module, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
        assert "opdock" not in sys.modules
        with torch.no_grad():
            run = torch.compile(module, backend="opdock", mode="reduce-overhead")
            torch.testing.assert_close(run(x), module(x))
            import opdock.torch
            with opdock.torch.device().profile() as profile:
                run(x)
        print(opdock.torch.device().backend, "MatMul" in str(profile), "onnx" in sys.modules)
    """
    assert support.output_of("-c", program, OPDOCK_BACKEND=backend).split() == [backend, "True", "False"]


def test_torchs_thread_count_is_followed(monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert opdock.torch.device().info.cores == 1
    monkeypatch.setenv("OPDOCK_THREADS", "3")
    assert opdock.torch.device().info.cores == 3


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="give either 'fallback'"):
        torch.compile(torch.relu, backend="opdock", options={"max_autotune": True})(torch.ones(2))


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast", "opaque", "bare"])
def test_any_backend_runs_it(backend):
    module, x = network(), torch.randn(3, 24)
    with od.open(backend, fallback="allow") as device:
        assert_close(compiled(module, device)(x), module(x))
        assert ("aten.addmm" in device.fallbacks) == (backend in ("opaque", "bare"))


# Sizes and weights


def test_one_graph_serves_every_size(fast, monkeypatch):
    module = network()

    def function(x):
        half = x[:, : x.shape[1] // 2]
        positions = torch.arange(half.shape[1])[:, None] / x.shape[0]
        return module(half + positions).flatten(0, 1), half.shape[1] * 2

    run = compiled(function, fast, dynamic=True)
    run(torch.randn(3, 8, 24))
    monkeypatch.setattr("opdock.torch.importer.FxEntry.trace", None)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 4), (5, 9), (7, 300)):
            x = torch.randn(*shape, 24)
            assert_close(run(x), function(x))


def test_weights_are_packed_once_for_all_graphs(fast):
    module = network(200)
    run = compiled(module, fast)
    assert launched(fast, run, torch.randn(1, 200)).count("TransData") == 2
    for shape in ((1, 200), (4, 200), (9, 200), (2, 3, 200)):
        op_types = launched(fast, run, torch.randn(shape))
        assert "TransData" not in op_types
        assert "Transpose" not in op_types


def replace_data(layer):
    layer.weight.data = torch.randn_like(layer.weight)


def fused_step(layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[3, 7] = 5
    torch.optim.SGD([layer.weight], lr=1, fused=True).step()


CHANGES = {
    "a fused optimiser": fused_step,
    "swap_tensors": lambda layer: torch.utils.swap_tensors(layer.weight, nn.Linear(600, 600).weight),
    "in place": lambda layer: layer.weight[3, 7].add_(5),
    "load_state_dict": lambda layer: layer.load_state_dict(nn.Linear(600, 600).state_dict()),
    "assign": lambda layer: layer.load_state_dict(nn.Linear(600, 600).state_dict(), assign=True),
    "a triangle through data": lambda layer: layer.weight.data.triu_(),
    "new data": replace_data,
    "transposed data": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "a row through data": lambda layer: layer.weight.data[123].zero_(),
    "a column through numpy": lambda layer: layer.weight.detach().numpy()[:, 77].fill(1),
    "one bias through data": lambda layer: layer.bias.data[301].add_(9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_used(fast, change):
    module, x = network(600), torch.randn(3, 600)
    run = compiled(module, fast)
    before = run(x)
    CHANGES[change](module[0])
    assert not torch.allclose(before, module(x))
    assert_close(run(x), module(x))


def test_loading_the_same_weights_packs_nothing(fast):
    module, x = network(600), torch.randn(3, 600)
    run = compiled(module, fast)
    run(x)
    module.load_state_dict(copy.deepcopy(module.state_dict()))
    assert "TransData" not in launched(fast, run, x)


def test_a_number_that_changes_may_fill_a_pad(fast):
    run = compiled(lambda x, fill: torch.constant_pad_nd(x, (1, 0), fill), fast)
    assert [run(torch.ones(1), fill).tolist() for fill in (2, 3, 4)] == [[2, 1], [3, 1], [4, 1]]


def test_weights_that_were_made_in_inference_mode_may_change(fast):
    with torch.inference_mode():
        module, x = network(), torch.randn(3, 24)
        run = compiled(module, fast)
        run(x)
        module[0].weight[2, 2] += 3
        assert_close(run(x), module(x))


def test_modules_that_share_a_graph_keep_their_own_weights_and_free_them(fast):
    modules, x = [network(300) for _ in range(3)], torch.randn(2, 300)
    run = compiled(lambda module, x: module(x), fast)
    for module in modules * 2:
        assert_close(run(module, x), module(x))
    assert "TransData" not in launched(fast, run, modules[0], x)
    held = fast.memory_stats().allocated
    del modules[1:], module
    gc.collect()
    assert fast.memory_stats().allocated < held - 2 * 300 * 300 * 4


@pytest.mark.parametrize("change", ["in place", "anew", "every parameter"])
def test_tensors_that_keep_changing_become_inputs(fast, monkeypatch, change):
    module, x, kept = nn.BatchNorm1d(4).eval(), torch.randn(3, 4), []
    run = compiled(module, fast)
    for turn in range(12):
        if turn == 8:
            monkeypatch.setattr("opdock.torch.importer.FxEntry.trace", None)
        if change == "anew":
            kept.append(module.running_mean)
            module.running_mean = module.running_mean + 1
        elif turn % 2:
            for each in module.parameters() if change == "every parameter" else [module.running_mean]:
                each += 1
        assert_close(run(x), module(x))


def test_a_plain_attribute_is_no_constant(fast):
    module, x = nn.Module(), torch.ones(1, 600)
    module.table = torch.zeros(600, 600)
    run = compiled(lambda x: x @ module.table, fast)
    run(x)
    module.table.numpy()[5, 6] = 2
    assert run(x).sum() == 2


def test_threads_that_meet_a_change_together_leave_one_copy_of_the_weights(fast):
    module, x = network(600), torch.randn(3, 600)
    run = torch.no_grad()(compiled(module, fast))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            assert_close([run(x), *pool.map(run, [x] * 16)], [module(x)] * 17)
            module[0].weight += 0.01
            assert_close([*pool.map(run, [x] * 16)], [module(x)] * 16)
    gc.collect()
    assert fast.memory_stats().allocated < 2 * module[0].weight.nbytes


# Memory


def test_inputs_stay_and_results_are_new(fast):
    def function(x):
        return x.clone(), x + 0, torch.zeros(3), x * 2, x * 2

    run = compiled(function, fast)
    for size in (3, 2**20):
        x = torch.randn(size)
        kept, first, second = x.clone(), run(x), run(x)
        for result in second:
            result.fill_(7)
        assert len({each.data_ptr() for each in (x, *first, *second)}) == 11
        assert_close((x, first, run(x)), (kept, function(kept), function(kept)))
        assert all(len(result.resize_(2 * size)) == 2 * size for result in first)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_and_the_sharing_of_eager_mode(fast, dynamic):
    conv = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)

    def function(x, y):
        image, product = conv(x), y.T * 2
        return (
            image,
            image.mean((2, 3), keepdim=True),
            product,
            product[1:, ::2],
            product.T + 1,
            y[0].expand(3, -1),
            torch.logical_not(y.T),
            y.T.select_scatter(y[:, 0], 0, 1),
            y[:, 0].slice_scatter(y[0, :2], 0, 1, 3),
        )

    x, y = torch.randn(2, 3, 6, 7).to(memory_format=torch.channels_last), torch.randn(8, 10)[::2]
    run, other = compiled(function, fast, dynamic=dynamic), torch.randn(15, 11)[::3]
    assert_close(run(x, other), function(x, other), check_stride=True)
    assert_close(got := run(x, y), function(x, y), check_stride=True)
    assert got[3].untyped_storage().data_ptr() == got[2].data_ptr()
    assert got[5].data_ptr() == y.data_ptr()


@pytest.mark.parametrize("first_overlaps", [False, True])
def test_written_inputs_may_overlap_in_any_call(first_overlaps):
    def function(a, b):
        a.add_(1)
        return b * 2

    def arguments(overlaps):
        x = torch.arange(8.0)
        return x[:4], x[2:6] if overlaps else torch.ones(4), x

    with od.open(fallback="allow") as device:
        run = compiled(function, device)
        for overlaps in (first_overlaps, True, False, True):
            ours, theirs = arguments(overlaps), arguments(overlaps)
            assert_close((run(*ours[:2]), ours), (function(*theirs[:2]), theirs))
        assert "overlapping inputs" in device.fallbacks


def test_a_module_may_write_to_its_buffers(fast):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4, 3))

        def forward(self, x, at):
            self.rows.index_copy_(0, at, x)
            return self.rows.sum(0)

    ours, theirs = Counter(), Counter()
    run = compiled(ours, fast)
    for turn in range(4):
        arguments = torch.randn(1, 3), torch.tensor([turn])
        assert_close((run(*arguments), ours.rows), (theirs(*arguments), theirs.rows))


def test_threads_share_a_compiled_module(fast):
    module, inputs, start = network(), torch.randn(4, 3, 24), threading.Barrier(4)
    run = compiled(module, fast)
    run(inputs[0])

    @torch.no_grad()
    def work(x):
        start.wait()
        return [run(x) for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(results, [module(x)] * 30)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_that_torch_refuses_is_an_error(fast, index):
    run = compiled(nn.Embedding(5, 2), fast)
    with pytest.raises(od.LaunchError, match="out of range"):
        run(torch.tensor([index]))
    assert run(torch.tensor([4])).shape == (1, 2)


# Fallbacks


def partly_supported(x):
    return (x * 2).sort().values.cummax(0).values + x.sort().values.exp()


def test_a_fallback_is_counted_and_named():
    x = torch.randn(9)
    with od.open() as device:
        run = compiled(partly_supported, device)
        with pytest.warns(od.FallbackWarning, match=r"aten\.sort, since opdock has no rule.*aten\.cummax"):
            assert_close(run(x), partly_supported(x))
        assert "Mul" in launched(device, run, x)  # and it warns only once
        assert device.fallbacks == {"aten.sort": 4, "aten.cummax": 2}


def test_a_fallback_can_be_refused():
    run = torch.compile(partly_supported, backend="opdock", options={"fallback": "error"})
    with pytest.raises(od.UnsupportedError, match=r"aten\.sort"):
        run(torch.randn(9))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: (x.to(torch.complex64) * 1j).imag + 1, "aten.mul"),
        (
            lambda x: nn.functional.max_pool2d(x[None, None], 2, return_indices=True),
            "aten.max_pool2d_with_indices",
        ),
        (lambda x: x.long() // (x.long() + 9), "aten.div"),
        (lambda x: x[x > 0].sum() * 2, "aten.index"),
        (lambda x: nn.functional.dropout(x * 2) + torch.rand(4) + torch.bernoulli(x.sigmoid()), "aten.rand"),
    ],
)
def test_what_stays_with_torch_gives_torchs_results(function, name):
    x = torch.randn(4, 4)
    with od.open(fallback="allow") as device:
        run = compiled(function, device, fullgraph=True)
        results = [(torch.manual_seed(1), each(x))[1] for each in (run, function)]
        assert name in device.fallbacks
    assert_close(*results)


def test_gradients_are_never_lost():
    ours, x = network(), torch.randn(3, 24)
    theirs = copy.deepcopy(ours)
    with od.open() as device:
        run = compiled(ours, device)
        run(x)
        with torch.enable_grad():
            with pytest.warns(od.FallbackWarning, match=r"needs gradients.*torch\.no_grad"):
                run(x).sum().backward()
            theirs(x).sum().backward()
        assert device.fallbacks == {"autograd": 1}
    assert_close([each.grad for each in ours.parameters()], [each.grad for each in theirs.parameters()])


def test_forward_mode_gradients_are_not_lost_either():
    with od.open(fallback="allow") as device:
        run = compiled(lambda x: x * 2, device)
        run(torch.ones(3))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(torch.ones(3), torch.ones(3)))).tangent
        assert (tangent.tolist(), device.fallbacks) == ([2, 2, 2], {"autograd": 1})


def test_gradients_can_be_refused_and_frozen_modules_need_none(fast):
    module, x = network(), torch.randn(3, 24)
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        with pytest.raises(od.UnsupportedError, match="needs gradients"):
            compiled(module, fast)(x)
        assert_close(compiled(module.requires_grad_(False), fast)(x), module(x))
        with pytest.raises(od.UnsupportedError, match="needs gradients"):
            compiled(module, fast)(x.requires_grad_())
