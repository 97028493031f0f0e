"""Recognise the files that people give by mistake, in place of a model or an array."""

MODEL_MAGIC = b"\x89OPDOCK\n"
"""A model file begins so. A transfer as text would change its first or its last byte."""
_MISTAKEN_FILES = {
    (MODEL_MAGIC,): "a saved model; open it with od.load_model, or give its path to `opdock run`",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    tuple(b"\x80%c" % protocol for protocol in range(2, 6)): "a pickle, which is never run; export to ONNX",
    (b"PK\x03\x04",): "a zip archive, as PyTorch and Keras save; export the model to ONNX",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page; download the raw file",
    (b"\x1f\x8b",): "compressed with gzip; unpack it first",
}


def mistaken_for(start: bytes) -> str | None:
    """Return what a file that begins so is, and the way out, if people often give such a one by mistake."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip(b"\r\n")
    return next((what for marks, what in _MISTAKEN_FILES.items() if start.startswith(marks)), None)
