"""Name the optional parts of the kernel language, of which a backend states those that it runs."""

import enum


class LanguagePart(enum.StrEnum):
    """A part of the kernel language that a backend may lack. Every backend with kernels runs the rest."""

    SHAPES = "shapes"
    """`x.shape`, `x.ndim`, `x[i, j]`, and local buffers with several axes."""
    EXTENDED_SYNTAX = "extended_syntax"
    """Bool parameters, named tuples, `**`, `divmod`, `len`, `reversed`, `math.log2`, and `^` on masks."""
    PARALLEL_LOOPS = "parallel_loops"
    """`block.parallel`."""
    MORE_ATOMICS = "more_atomics"
    """`atomic_max`, `atomic_min`, `atomic_exchange` and `atomic_cas`."""
    INTEGER_VECTORS = "integer_vectors"
    """Vectors of int32, with their loads, stores, conversions and bit casts."""
    DOT_PRODUCTS = "dot_products"
    """Loads and stores of quads, and their exact dot products. These need integer vectors too."""
    LANES = "lanes"
    """Lane numbers, one lane's value, shifts and scans across lanes. These need integer vectors too."""
    MASKED_MEMORY = "masked_memory"
    """Gathers, scatters, and loads and stores under a mask. These need integer vectors too."""
    VECTOR_MATH = "vector_math"
    """Vector `log`, `tanh`, `sin`, `cos`, `sigmoid`, `rsqrt`, `floor` and `round`.

    Most are written in the kernel language, and need the parts for integer vectors, lanes and syntax too.
    """
