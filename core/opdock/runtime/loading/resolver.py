"""Where the binary of a kernel comes from: a package, a kernel store, or the backend's compiler."""

from collections.abc import Callable, Mapping, Sequence

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import (
    BINARY_FORM,
    BinaryFunction,
    KernelBinary,
    plain_name,
    sha256,
    source_id,
)
from opdock.plugin import ArgumentError, FunctionSource, KernelCode, UnsupportedError
from opdock.runtime.driver.connection import Connection
from opdock.runtime.support.interrupts import shielded
from opdock.runtime.support.weak import WeakValues

Found = tuple[KernelBinary, BinaryFunction]
OnMiss = Callable[[KernelCode], None]


class BinaryResolver:
    """Finds the binaries of one device's kernels among the prebuilt ones, or compiles them."""

    def __init__(self, connection: Connection) -> None:
        self._backend = connection.backend
        self._toolchain = connection.toolchain
        self._kernel_forms = connection.backend.load().kernel_forms
        self._vector_width = connection.info.vector_width
        self._built: WeakValues[str, KernelBinary] = WeakValues()

    def takes(self, kernel: KernelCode) -> bool:
        return kernel.form in self._kernel_forms or (kernel.form == BINARY_FORM and bool(self._toolchain))

    def require_form(self, kernel: KernelCode) -> None:
        if not self.takes(kernel):
            raise UnsupportedError(
                f"backend {self._backend.name!r} cannot run kernel {kernel.name}, "
                f"whose form is {kernel.form!r}; it takes {list(self._kernel_forms)}. Choose another backend"
            )

    def require_source(self, kernel: KernelCode) -> None:
        self.require_form(kernel)
        if kernel.form == BINARY_FORM:
            raise ArgumentError(
                f"kernel {kernel.name} is compiled already; build the package from its source"
            )

    def find(
        self,
        sources: Mapping[int, FunctionSource],
        key: int,
        prebuilt: Sequence[PrebuiltBinaries],
        on_miss: OnMiss | None,
    ) -> Found:
        """Return a binary with the function `key`. If one must be compiled, it gets all of `sources`."""
        source = sources[key]
        self.require_form(source.kernel)
        if source.kernel.form == BINARY_FORM:
            return _compiled_already(source)
        for binaries in prebuilt:
            if found := binaries.find(source):
                return found
        if on_miss:
            on_miss(source.kernel)
        binary = self.build(sources[min(sources)].kernel.name, sources)
        return binary, binary.function(key)

    def build(self, name: str, sources: Mapping[int, FunctionSource]) -> KernelBinary:
        """Return one binary with these functions by tiling key. Its id is the name and a digest."""
        if not self._toolchain:  # nothing is compiled, so nothing can be specialised
            sources = {key: source._replace(constants=None) for key, source in sources.items()}
        functions = tuple(self._described(key, source) for key, source in sorted(sources.items()))
        by_symbol = {function.symbol: sources[function.tiling_key] for function in functions}
        content = name, [(f.symbol, f.source_id, by_symbol[f.symbol].kernel.place) for f in functions]
        digest = sha256(repr(content).encode())
        if binary := self._built.get(digest):
            return binary
        name, toolchain = plain_name(name), self._toolchain
        if toolchain:
            # An interrupt inside a compiler, or inside its imports, can break it for good.
            image = shielded(self._backend.guarded, "toolchain", toolchain.compile, by_symbol)
            binary = KernelBinary(
                # From the bytes too, since two compilations of one source need not give the same.
                id=f"{name}_{sha256(image + ''.join(f.source_id for f in functions).encode())[:16]}",
                image=image,
                functions=functions,
                target=toolchain.target,
                magic=toolchain.magic,
                metadata="; ".join(map(_signature, functions)),
                is_static=any(source.constants for source in sources.values()),
            )
        else:
            binary = KernelBinary(
                id=f"{name}_{digest[:16]}", image=b"", functions=functions, target=None, _sources=by_symbol
            )
        self._built[digest] = binary = self._built.get(digest) or binary  # another thread's may be first
        return binary

    def _described(self, key: int, source: FunctionSource) -> BinaryFunction:
        kernel = source.kernel
        return BinaryFunction(
            name=kernel.name,
            symbol=f"opdock_{plain_name(kernel.name)}_{int(key)}",
            tiling_key=int(key),
            parameters=kernel.parameters,
            dtypes=source.dtypes,
            atomic_clean=kernel.atomic_clean,
            source_id=source_id(source, self._vector_width),
        )


def _compiled_already(source: FunctionSource) -> Found:
    binary, function = source.kernel.body
    for (name, _), given, wanted in zip(function.parameters, source.dtypes, function.dtypes, strict=True):
        if given != wanted:
            raise ArgumentError(
                f"argument {name} of kernel {function.name} is {given}, "
                f"but {binary.origin or 'its binary'} was built for {wanted}; "
                f"give that, or build the kernel for {given} too"
            )
    return binary, function


def _signature(function: BinaryFunction) -> str:
    pairs = zip(function.parameters, function.dtypes, strict=True)
    return (
        f"{function.name}({', '.join(f'{name}: {dtype}' for (name, kind), dtype in pairs if kind.is_buffer)})"
    )
