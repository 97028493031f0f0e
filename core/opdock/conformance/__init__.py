"""The conformance kit. `opdock conform` runs it, and so does a test file that holds

test_conformance = opdock.conformance.suite("my_backend")
"""

from opdock.conformance.sessions import suite

__all__ = ["suite"]
