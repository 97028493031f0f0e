"""The graph IR, and how a graph is built, folded, evaluated on the host and printed."""
