"""The way from a kernel to a function handle: find or compile its binary, load it and count its holders."""
