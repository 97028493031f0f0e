import pytest

from support.jobs import Job

QUICK = [("spawn", 3, "cpu_ref"), ("spawn", 2, "numba_fast")]
SLOW = [
    ("python", 1, "numba_fast"),
    *(("spawn", n_pes, "cpu_ref") for n_pes in (1, 2, 4, 5)),
    *(("spawn", n_pes, "numba_fast") for n_pes in (3, 4, 5)),
    ("spawn", 2, "opaque"),
    ("mpiexec", 3, "numba_fast"),
    ("hosts", 2, "numba_fast"),
    ("hosts", 3, "cpu_ref"),
    ("hosts", 5, "numba_fast"),
]


@pytest.fixture(
    scope="package",
    params=[*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)],
    ids=lambda each: "-".join(map(str, each)),
)
def job(request, tmp_path_factory, environment):
    job = Job(tmp_path_factory.mktemp("job"), *request.param)
    yield job
    job.close()


def pytest_runtest_teardown(item, nextitem):
    """Idle PEs poll, which would slow every later test."""
    if "job" in item.funcargs and not (nextitem and "job" in nextitem.fixturenames):
        item.funcargs["job"].close()
