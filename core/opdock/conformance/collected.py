"""What `opdock conform` hands to pytest. The command's plugin supplies the arguments."""

from collections.abc import Callable


def test_conformance(check: str, run_check: Callable[[str], None]) -> None:
    run_check(check)
