"""A check gives the same verdict alone, in a new process, as it does after the others."""

from support import command


def test_a_check_of_queues_passes_before_any_binary_was_loaded():
    check = "order/a_submit_and_a_poll_do_not_wait"
    assert "numba_fast conforms" in command("conform", "--backend", "numba_fast", "--only", check)
