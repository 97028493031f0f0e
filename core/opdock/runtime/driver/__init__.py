"""The checked way to one open device of a backend: its hooks, its scheduler and its queues."""
