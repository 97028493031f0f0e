"""The long tail: a node that no operator of ours serves runs on the host, or is refused by name."""
