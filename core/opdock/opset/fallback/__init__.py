"""Run a node that no operator of ours serves on the host, or refuse it by name."""
