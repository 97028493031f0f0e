"""Lower a frozen kernel to the IR. This is the only judge of what the kernel language is.

Each function's steps are run on symbolic values, once for each set of argument types and constants.
Constants are folded on the way, and a branch that a constant rules out is never looked at.
"""
