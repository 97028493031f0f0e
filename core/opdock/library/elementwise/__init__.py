"""The elementwise operators. Each is defined once, and plain and fused kernels are made from that."""
