"""Find, load, validate and unload the chosen backend."""

import dataclasses
import errno
import os
import reprlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import importlib_metadata
import pluggy

from opdock.plugin import (
    API_VERSION,
    MAX_DEVICES,
    ArgumentError,
    BackendError,
    BackendInfo,
    DeviceInfo,
    Error,
    LanguagePart,
    Observer,
    OutOfMemoryError,
    Primitives,
    Scheduler,
    Status,
    Toolchain,
    UnsupportedError,
    hookspecs,
    sdma,
)
from opdock.plugin.errors import is_interrupt, thread_limit_error

ENTRY_POINT_GROUP = "opdock.backends"
DEFAULT_BACKEND = "cpu_ref"
_RESULTS: dict[str, type] = {
    "opdock_map": memoryview,
    "opdock_observer": Observer,
    "opdock_scheduler": Scheduler,
    "opdock_sdma_open": sdma.Engine,
    "opdock_shmem_primitives": Primitives,
    "opdock_toolchain": Toolchain,
}
_EXHAUSTED = {errno.EAGAIN, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOSPC}
"""The codes by which the system says that it has run out of processes, open files or disk space."""


def installed() -> dict[str, list[importlib_metadata.EntryPoint]]:
    """The entry points that claim each backend name. Imports none of them."""
    claims: dict[str, dict[str, importlib_metadata.EntryPoint]] = {}
    for entry in importlib_metadata.entry_points(group=ENTRY_POINT_GROUP):
        # A plugin that is both bundled and installed on its own shows the same target twice.
        claims.setdefault(normalised(entry.name), {})[entry.value] = entry
    return {name: list(claims[name].values()) for name in sorted(claims)}


def chosen_name(requested: str | None = None) -> str:
    """The argument, else `OPDOCK_BACKEND`, else the default. Empty counts as not given."""
    if not isinstance(requested, str | None):
        raise ArgumentError(f"backend is {requested!r}; give a backend's name, such as {DEFAULT_BACKEND!r}")
    from_environment = os.environ.get("OPDOCK_BACKEND", "")
    return normalised(requested or "") or normalised(from_environment) or DEFAULT_BACKEND


def can_set_threads(name: str) -> bool:
    """Return whether a backend takes `od.open(threads=...)`. One for a GPU, say, has no threads to count."""
    backend = Backend(name)
    backend.load()
    return backend.has("opdock_set_threads")


def normalised(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def closed_device(reason: str = "is closed") -> ArgumentError:
    """Return the error for the use of a device that can no longer be used."""
    return ArgumentError(f"the device {reason}; open a new one with od.open()", code=Status.DEVICE_CLOSED)


def _passes_through(error: Exception) -> bool:
    """Return whether an exception from a backend says what is wrong as it is. A warning may be an error."""
    return isinstance(error, Error | MemoryError | Warning) or is_interrupt(error)


class Backend:
    """One backend with a plugin manager of its own, so that no other is ever called."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._loaded: tuple[pluggy.PluginManager, BackendInfo] | None = None
        self._calling: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
        """For each thread, a lock that it holds while it is inside the backend."""
        self._closing_thread: int | None = None

    def load(self) -> BackendInfo:
        """Import and validate the plugin, unless that is done. A failure leaves it unloaded."""
        with self._lock:
            if self._loaded is None:
                manager = self._registered(self._imported())
                self._loaded = manager, self._described(manager)
            return self._loaded[1]

    def begin_closing(self) -> None:
        """Wait for the calls that other threads are making, and refuse their later ones."""
        self._closing_thread = threading.get_ident()
        for lock in list(self._calling.values()):
            with lock:
                pass

    def unload(self) -> None:
        with self._lock:
            self._loaded = None

    def call(self, hook: str, **arguments: object) -> Any:
        """Call a hook. One that the backend leaves out gives None."""
        loaded = self._loaded
        if loaded is None:
            raise closed_device()
        result = self._call(loaded[0], hook, **arguments)
        if result is not None and not isinstance(result, kind := _RESULTS.get(hook, object)):
            raise self.nonsense(hook, result, f"a {kind.__name__} or None")
        return result

    def has(self, hook: str) -> bool:
        return bool(self._loaded and getattr(self._loaded[0].hook, hook).get_hookimpls())

    def require(self, hook: str, **arguments: object) -> Any:
        """Call a hook that must give a result."""
        result = self.call(hook, **arguments)
        if result is None:
            raise self._broken(f"its hook {hook} returned None")
        return result

    def _call(self, manager: pluggy.PluginManager, hook: str, **arguments: object) -> Any:
        return self.guarded(f"hook {hook}", getattr(manager.hook, hook), **arguments)

    def guarded(self, what: str, function: Callable[..., Any], *args: object, **keywords: object) -> Any:
        """Call something of the backend's. It is blamed for an exception that has no other cause."""
        thread = threading.get_ident()
        with self._calling[thread]:
            if self._closing_thread not in (None, thread):
                raise closed_device()
            try:
                return function(*args, **keywords)
            except Exception as error:
                self.blame(what, error)

    def blame(self, what: str, error: Exception) -> NoReturn:
        """Raise an exception that came out of the backend, as it is or as an error that names the backend."""
        if _passes_through(error):
            raise error
        raise self._explained(f"its {what}", error) from error

    def _explained(self, action: str, error: BaseException) -> Error:
        """Return the error to raise in place of one that came out of the backend."""
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            return OutOfMemoryError(f"the host has no room for backend {self.name!r} ({error}); free some")
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            return UnsupportedError(
                f"the system has run out of something that backend {self.name!r} needs ({error}); "
                "free some, or raise the limit"
            )
        return thread_limit_error(error) or self._broken(f"{action} raised {type(error).__name__}: {error}")

    def _imported(self) -> object:
        claims = installed()
        if self.name not in claims:
            raise BackendError(
                f"no backend is named {self.name!r}; set OPDOCK_BACKEND, or the backend argument, "
                f"to one of: {', '.join(claims)}"
            )
        entry, *rivals = claims[self.name]
        if rivals:
            owners = " and ".join(f"{e.dist.name if e.dist else '?'} ({e.value})" for e in claims[self.name])
            raise BackendError(
                f"the backend name {self.name!r} is claimed by {owners}; uninstall all but one"
            )
        try:
            return entry.load()
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and _passes_through(error):
                raise
            raise self._explained(f"importing {entry.value}", error) from error

    def _registered(self, plugin: object) -> pluggy.PluginManager:
        manager = pluggy.PluginManager("opdock")
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(plugin, self.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise self._broken(" ".join(str(error).split())) from error
        self._require_hooks(manager, *hookspecs.REQUIRED_HOOKS)
        return manager

    def _described(self, manager: pluggy.PluginManager) -> BackendInfo:
        info = self._call(manager, "opdock_describe")
        if not isinstance(info, BackendInfo):
            raise self.nonsense("opdock_describe", info, "a BackendInfo")
        if info.api_version != API_VERSION:
            raise self._broken(f"it needs backend API version {info.api_version}, and this is {API_VERSION}")
        self._check_fields(info)
        if len(info.devices) > MAX_DEVICES:
            raise self._broken(f"it lists {len(info.devices)} devices, and the most is {MAX_DEVICES}")
        if info.kernel_forms and not manager.hook.opdock_toolchain.get_hookimpls():
            self._require_hooks(manager, "opdock_load_kernel")
        return info

    def _check_fields(self, info: BackendInfo) -> None:
        for name, kind in [("devices", DeviceInfo), ("kernel_forms", str), ("language_parts", LanguagePart)]:
            items = getattr(info, name)
            is_list = isinstance(items, Sequence) and not isinstance(items, str)
            if not is_list or not all(isinstance(item, kind) for item in items):
                raise self.nonsense("opdock_describe", items, f"a list of {kind.__name__} as its {name}")
        for device in info.devices:
            limits = dataclasses.asdict(device)
            for name, text in [("name", limits.pop("name")), ("summary", info.summary)]:
                if not isinstance(text, str):
                    raise self.nonsense("opdock_describe", text, f"text as its {name}")
            for name, value in limits.items():
                least = 0 if name == "local_memory_bytes" else 1
                if not isinstance(value, int) or value < least:
                    raise self.nonsense("opdock_describe", value, f"an int from {least} as its {name}")

    def _require_hooks(self, manager: pluggy.PluginManager, *hooks: str) -> None:
        if missing := [hook for hook in hooks if not getattr(manager.hook, hook).get_hookimpls()]:
            raise self._broken(f"it lacks the required hook {', '.join(missing)}")

    def nonsense(self, hook: str, result: object, wanted: str) -> BackendError:
        return self._broken(f"its hook {hook} returned {reprlib.repr(result)}, not {wanted}")

    def _broken(self, cause: str) -> BackendError:
        return BackendError(
            f"backend {self.name!r} does not work: {cause}. "
            "Mend or reinstall its package, or choose another from `opdock backends`"
        )
