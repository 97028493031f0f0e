import compileall
import gc
import os
import signal
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

import opdock as od
import support

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests already fill every core, so in the processes that they start, BLAS's threads would only spin.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would every process that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 60)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are imported, so a test's examples would
# depend on the tests that ran before it. It has no setting for that.
providers._get_local_constants = providers.Constants


def pytest_configure(config):
    """Compile the source once. Under PYTHONDONTWRITEBYTECODE each of hundreds of processes would."""
    if not hasattr(config, "workerinput"):
        for folder in ("core", "plugins", "tests/support"):
            compileall.compile_dir(support.ROOT / folder, quiet=1)


def pytest_collection_finish():
    """Spare every later collection of garbage the modules and tests, which live to the end."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def environment(request, tmp_path_factory):
    """The test backends are installed, and nothing of the developer's own setup is seen."""
    site = tmp_path_factory.mktemp("site")
    support.install(
        site,
        "test_backends",
        **{
            name: f"support.backends:{name}"
            for name in (
                "opaque",
                "bare",
                "bare_nhwc",
                "sigmoid_only",
                "checked_tuned",
                "small_tuned",
                "checked_library",
                "small_library",
                "watched",
                "scripted",
                "planted",
            )
        },
        opencl="opdock_opencl",
        my_backend="opdock.cli.scaffold.cc_backend:backend",
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OPDOCK_")]:
            patch.delenv(name)
        patch.setenv("OPDOCK_CACHE_DIR", str(request.config.cache.mkdir("kernels")))
        patch.setenv(
            "PYTHONPATH",
            os.pathsep.join([str(site), *(str(support.ROOT / each) for each in ("tests", "plugins/opencl"))]),
        )
        patch.setattr(sys, "path", [*sys.path, str(site)])
        yield


@pytest.fixture(params=["cpu_ref", "numba_fast", "opaque"])
def dev(request):
    with od.open(request.param, fallback="allow") as device:
        yield device


@pytest.fixture(params=["cpu_ref", "numba_fast"])
def real(request):
    """A device of each of the product's own backends, on which nothing may fall back."""
    with od.open(request.param, fallback="error") as device:
        yield device


@pytest.fixture
def switch_threads_every():
    """Give a function that sets how many seconds a Python thread runs before the next, for this test."""
    before = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(before)


@pytest.fixture(scope="session")
def download():
    """Fetch a file of a model hub's repository. With no network the test skips, but in CI it fails."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fetch(repository, file):
        try:
            return Path(hf_hub_download(repository, file))
        except LocalEntryNotFoundError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{repository} is not cached, and there is no network to download it")

    return fetch


@pytest.fixture(scope="session")
def minilm_path(download):
    import models

    download(models.MINILM_REPOSITORY, "tokenizer.json")
    return download(models.MINILM_REPOSITORY, "onnx/model.onnx")
