"""The portable library: a plain kernel and a tiling for each built-in operator.

A backend that runs `@od.kernel` gets them all with `registry.add_library()`. They are right at any vector
width and alignment, and need at most 8 KiB of local memory.
"""
