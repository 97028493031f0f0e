"""Write a model to one file, with the packed weights and the kernels for every size that it takes."""

import itertools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import importlib_metadata

from opdock.graph.decoders import decoder_caches, implied_inputs, length_axis
from opdock.graph.file.container import DataWriter, require_replaceable, write_model_file
from opdock.graph.file.kernels import write_kernels
from opdock.graph.file.tensors import TensorTable
from opdock.graph.file.value_types import type_record
from opdock.graph.interface import Interface
from opdock.graph.loaded import LoadedModel
from opdock.graph.session import Session
from opdock.graph.size_ranges import SizeRanges
from opdock.plugin import ArgumentError, LaunchError, UnsupportedError
from opdock.plugin.errors import ModelError
from opdock.runtime.support.call_sites import call_site

TRIAL_BATCH = 2
TRIAL_SIZES = 64, 224, 8, 512
"""Dynamic dimensions other than a batch are tried at these sizes in turn, until the model takes one."""
MAX_TRIALS = 16
"""A model is traced at no more than this many combinations of sizes."""
MAX_TRIAL_ELEMENTS = 2**22
"""A size that makes an input larger is passed over, since a model with a graph break is run for a trial."""
MAX_SEQUENCE_RANK = 3
"""An input of a higher rank is an image, whose height and width are not tried at 1."""


def save_model(model: LoadedModel, path: Path) -> None:
    """Trace a model at sizes of each kind, and write its graph, its weights and its kernels."""
    source, executor, _ = model.check_open()
    require_replaceable(path)
    source.graph.require_savable()
    has_run = executor.variants.has_traced
    failure = _compile_for_each_kind_of_size(model)
    if failure and not has_run and model.device._context.binaries.toolchain:
        message = (
            f"{path} will lack some of the model's kernels, since {failure}. Run it once before you save it"
        )
        warnings.warn_explicit(message, UserWarning, *call_site())
    binaries, tensors = model.binaries_for_any_size(), TensorTable()
    graph = source.graph.described(tensors)

    def fill(data: DataWriter) -> dict[str, Any]:
        start = data.position
        kernels = write_kernels(data, model.device._context.binaries, binaries)
        table, forms = tensors.write(data, executor.weights.kept.copy(), data.position - start)
        return {
            "writer": f"opdock {importlib_metadata.version('opdock')}",
            "inputs": {name: type_record(each) for name, each in source.inputs.items()},
            "outputs": {name: type_record(each) for name, each in source.outputs.items()},
            "metadata": dict(source.metadata),
            **graph,
            "tensors": table,
            "forms": forms,
            "exactInBfloat16": executor.weights.is_exact.copy(),
            "kernels": kernels,
        }

    write_model_file(path, fill)


def _compile_for_each_kind_of_size(model: LoadedModel) -> Exception | None:
    """Trace plain runs and a session's steps at made-up sizes. Return why none fitted, if none did."""
    interface, first_failure = model.interface, None
    for size in TRIAL_SIZES:
        usual, *others = itertools.islice(_trial_sizes(interface, size), MAX_TRIALS)
        if _most_elements(interface, usual) > MAX_TRIAL_ELEMENTS and size != min(TRIAL_SIZES):
            continue
        if failure := _compile_at(model, usual):
            first_failure = first_failure or failure
            continue
        for sizes in others:
            _compile_at(model, sizes)
        return None
    return first_failure


def _compile_at(model: LoadedModel, sizes: dict[str, int]) -> Exception | None:
    """Compile for one size of each dimension, and return the error if the model does not take those."""
    try:
        model.compile(SizeRanges(model.interface, sizes), tuple(model.interface.outputs), is_for_saving=True)
        if decoder_caches(model.interface):
            with Session(model, 2 * max(sizes.values(), default=1), None) as session:
                session.compile(sizes)
    except (ArgumentError, LaunchError, MemoryError, ModelError, UnsupportedError) as error:
        return error
    return None


def _most_elements(interface: Interface, sizes: dict[str, int]) -> int:
    """Return how many elements the largest input with a dynamic dimension has at these sizes."""
    shapes = (
        kind.shape for kind in interface.required.values() if kind.shape and str in map(type, kind.shape)
    )
    return max(
        (math.prod(x if isinstance(x, int) else sizes[x] for x in shape) for shape in shapes), default=0
    )


def _trial_sizes(interface: Interface, size: int) -> Iterator[dict[str, int]]:
    """Yield sizes by dimension: first the usual ones, and then with some at 1, or with an empty cache.

    Those are the sizes that get graphs of their own, and so may need other kernels.
    """
    usual: dict[str, int] = {}
    may_be_one, cache_lengths = set(), set()
    for name, kind in interface.required.items():
        for axis, dimension in enumerate(shape := kind.shape or ()):
            if isinstance(dimension, int):
                continue
            usual.setdefault(dimension, size if axis else TRIAL_BATCH)
            if axis == length_axis(interface, name):
                cache_lengths.add(dimension)
            elif not axis or (len(shape) <= MAX_SEQUENCE_RANK and name not in implied_inputs(interface)):
                may_be_one.add(dimension)
    choices = {name: (each, 1) if name in may_be_one else (each,) for name, each in usual.items()}
    names = [name for name in choices if name not in cache_lengths]
    for length in (size // 2, 0, 1) if cache_lengths else (0,):
        for sizes in itertools.product(*map(choices.__getitem__, names)):
            yield dict(zip(names, sizes, strict=True)) | dict.fromkeys(cache_lengths, length)
