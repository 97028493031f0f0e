"""Make a toolchain from a compiler of the emitted source and a loader of its output."""

import abc
import hashlib
import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from opdock.kernels.emit.dialects import Dialect
from opdock.kernels.emit.interface import Entry, Failure
from opdock.kernels.emit.sources import Source, source
from opdock.kernels.program import lowering_digest
from opdock.plugin import (
    PYTHON_FORM,
    CompileError,
    DeviceInfo,
    Error,
    FunctionSource,
    KernelCache,
    Magic,
    Module,
    Target,
    UnsupportedError,
    host_thread_count,
    requested_checks,
)

Functions = Mapping[str, FunctionSource]

_log = logging.getLogger("opdock.compile")
_SIGNATURE = b"opdock emitted binary 1\n"
"""A binary is this line, a line of JSON with its entries, and then what the compiler made."""


class SourceToolchain(abc.ABC):
    """A `plugin.Toolchain` that emits kernels, and caches what its `build` makes of them.

    A subclass gives `build` and `load_code`. A model's kernels are then built on all cores at once, they can
    go into packages and kernel stores, and `Device.inspect` shows their source.

    Args:
        name: The backend's, which is also that of its folder in the kernel cache.
        info: The device.
        dialect: The language that `build` takes.
        target: What the binaries need of the machine that runs them.
        command: The compiler's command or options. A change to them leaves the cached binaries unused.
        threads: How many threads run a block, in a dialect that has threads.
    """

    magic = Magic.ELF_AIVEC
    runtime_id = ""
    lowers_kernels = True

    def __init__(
        self,
        name: str,
        info: DeviceInfo,
        dialect: Dialect,
        target: Target,
        command: Sequence[str] = (),
        threads: int = 1,
    ) -> None:
        self.target = target
        self.command = tuple(command)
        self._cache = KernelCache(name)
        self._info = info
        self._dialect = dialect
        self._threads = threads
        if "bounds" in requested_checks():
            _log.warning("backend %r does not check bounds; for OPDOCK_CHECK=bounds, use numba_fast", name)

    @abc.abstractmethod
    def build(self, path: Path) -> bytes:
        """Compile a source file, and return the code. Several threads may call this at once.

        Args:
            path: The file. It lies in a folder of its own, where the compiler may write.

        Raises:
            CompileError: If that fails. Its message then gains the path, and the file is kept.
        """

    @abc.abstractmethod
    def load_code(self, code: bytes, entries: Mapping[str, Entry]) -> Module:
        """Load what `build` returned, perhaps in another process, and give a function for each symbol.

        Raises:
            ValueError: If the device cannot load the code.
        """

    def run_compiler(self, *arguments: str | Path) -> None:
        """Run `command` with some more arguments.

        Raises:
            CompileError: If it cannot start, or fails. The message holds all that it printed.
        """
        compiler = f"the compiler {self.command[0]!r}"
        try:
            subprocess.run(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                check=True,
                start_new_session=True,  # a terminal's Ctrl-C is for the caller, who may well go on
            )
        except OSError as error:
            raise CompileError(
                f"{compiler} cannot be run: {error.strerror}; install it, or name another"
            ) from None
        except subprocess.CalledProcessError as error:
            raise CompileError(
                f"{compiler} ended with status {error.returncode}:\n{error.stdout.strip()}"
            ) from None

    def compile(self, functions: Functions) -> bytes:
        """Return one binary with these functions, from the cache or from `build`, or raise `CompileError`."""
        return self._cache.get(self._key(functions), lambda: self._binary(self._source(functions), functions))

    @contextmanager
    def _building(self, sources: Mapping[str, tuple[Source, Functions]]) -> Iterator[None]:
        with ThreadPoolExecutor(thread_name_prefix="opdock-compile", max_workers=host_thread_count()) as pool:
            # Whatever is not built here, `compile` builds, and it raises any error for the call concerned.
            with suppress(RuntimeError):  # no thread can start
                for key, each in sorted(sources.items(), key=lambda item: -len(item[1][0].text)):
                    pool.submit(self._cache.get, key, partial(self._binary, *each, keeps_source=False))
            try:
                yield
            except BaseException:
                pool.shutdown(cancel_futures=True)
                raise

    def compile_ahead(self, binaries: Sequence[Functions]) -> AbstractContextManager[None]:
        """Return a context in which other threads build those of these binaries that the cache lacks."""
        sources = {}
        for key, functions in {self._key(each): each for each in binaries}.items():
            with suppress(Error):
                if key not in self._cache:
                    sources[key] = self._source(functions), functions
        return self._building(sources)

    def listings(self) -> Mapping[str, Callable[[Functions], str]]:
        """Return the one stage that `Device.inspect` can show, which is the source."""
        return {self._dialect.name: lambda functions: self._source(functions).text}

    def compile_runtime(self) -> bytes:
        """Return no code, since emitted kernels need no runtime."""
        return b""

    def start(self, runtime: bytes) -> None:  # noqa: B027
        """Do nothing, since emitted kernels need no runtime."""

    def load(self, image: bytes, symbols: Sequence[str], magic: Magic, metadata: str) -> Module:
        """Load what `compile` returned, or raise `ValueError` for any other bytes."""
        if magic is Magic.ELF_AICPU or not image.startswith(_SIGNATURE):
            raise ValueError("it was not made from an emitted source")
        header, _, code = image.removeprefix(_SIGNATURE).partition(b"\n")
        entries = {
            symbol: Entry(threads, exchange_bytes, local_bytes, [Failure(*each) for each in failures])
            for symbol, (threads, exchange_bytes, local_bytes, failures) in json.loads(header).items()
        }
        if missing := [symbol for symbol in symbols if symbol not in entries]:
            raise ValueError(f"it has no function {missing[0]}")
        return self.load_code(code, entries)

    def _source(self, functions: Functions) -> Source:
        for kernel, _, _ in functions.values():
            if kernel.form != PYTHON_FORM:
                raise UnsupportedError(
                    f"kernel {kernel.name} has the form {kernel.form!r}; give an @od.kernel"
                )
        width = self._info.vector_width
        modules = {symbol: each.kernel.body.lower(each.dtypes, width) for symbol, each in functions.items()}
        return source(modules, self._dialect, self._threads)

    def _binary(self, emitted: Source, functions: Functions, keeps_source: bool = True) -> bytes:
        names = ", ".join(dict.fromkeys(each.kernel.name for each in functions.values()))
        _log.info("compiling kernel %s", names)
        path = Path(tempfile.mkdtemp(prefix="opdock-"), f"kernel{self._dialect.suffix}")
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, path.parent)
            path.write_text(emitted.text, "utf-8")
            try:
                code = self.build(path)
                self.load_code(code, emitted.entries).unload()  # what cannot be loaded must not be cached
            except (CompileError, OSError, ValueError) as error:
                if keeps_source:
                    cleanup.pop_all()
                raise CompileError(f"kernel {names} cannot be built from {path}: {error}") from None
        return _SIGNATURE + json.dumps(emitted.entries).encode() + b"\n" + code

    def _key(self, functions: Functions) -> str:
        content = [
            (symbol, kernel.digest, kernel.place, kernel.parameters, dtypes)
            for symbol, (kernel, dtypes, _) in functions.items()
        ]
        options = self._dialect, self.target, self.command, self._info.vector_width, self._threads
        return hashlib.sha256(repr((_emitter_digest(), options, content)).encode()).hexdigest()[:32]


@cache
def _emitter_digest() -> str:
    """Return a hash that changes whenever the same kernel may give another source."""
    paths = sorted(path for suffix in ("py", "h") for path in Path(__file__).parent.rglob(f"*.{suffix}"))
    return lowering_digest() + hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
