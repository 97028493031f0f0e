"""Find, load, validate and unload the chosen backend."""

import dataclasses
import os
import reprlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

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
    Observer,
    Primitives,
    Scheduler,
    Toolchain,
    hookspecs,
    sdma,
)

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


def normalised(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class Backend:
    """One backend with a plugin manager of its own, so that no other is ever called."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._loaded: tuple[pluggy.PluginManager, BackendInfo] | None = None

    def load(self) -> BackendInfo:
        """Import and validate the plugin, unless that is done. A failure leaves it unloaded."""
        with self._lock:
            if self._loaded is None:
                manager = self._registered(self._imported())
                self._loaded = manager, self._described(manager)
            return self._loaded[1]

    def unload(self) -> None:
        with self._lock:
            self._loaded = None

    def call(self, hook: str, **arguments: object) -> Any:
        """Call a hook. One that the backend leaves out gives None."""
        loaded = self._loaded
        if loaded is None:
            raise BackendError(f"backend {self.name!r} is unloaded; open a new device with od.open()")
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
        """Call something of the backend's, and blame it for any exception that is not ours."""
        try:
            return function(*args, **keywords)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise self._broken(f"its {what} raised {type(error).__name__}: {error}") from error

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
        except Error:
            raise
        except (Exception, SystemExit) as error:
            raise self._broken(f"importing {entry.value} raised {type(error).__name__}: {error}") from error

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
        for name, kind in [("devices", DeviceInfo), ("kernel_forms", str)]:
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
