"""Devices, memory, tensors, streams and launches.

Each of these imports only those before it: `support`, `driver`, `memory`, `loading`, `execution`,
`scheduling`, `tracing`, `context`, `process`, `tensors`, `streams`, `launching` and `device`.
"""
