"""A graph as a device runs it: its packed weights, its tiled calls and its plan for memory."""
