"""Both backends agree on random kernels: bit for bit, in the line at which they fail, or in refusing them."""

import pytest
from hypothesis import event, given, note
from hypothesis import strategies as st

import opdock as od
from support import drawn_kernels

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")


@pytest.fixture(scope="module")
def devices():
    with od.open("cpu_ref") as interpreter, od.open("numba_fast") as compiler:
        yield interpreter, compiler


@given(drawn_kernels.sources(), st.integers(0, 99))
def test_both_backends_agree_on_a_random_kernel(devices, source, seed):
    note(source)
    event(drawn_kernels.assert_agreement(devices, source, seed))
