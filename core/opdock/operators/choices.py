"""The result of choosing among the implementations that could serve a call."""

from collections.abc import Sequence
from typing import NamedTuple

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.operators.dependencies import FollowedFunction
from opdock.plugin import Implementation, KernelCode, Launchable


class Choice(NamedTuple):
    """The implementation that serves a call, with what is needed to load it and to know when it is stale."""

    implementation: Implementation
    prebuilt: Sequence[PrebuiltBinaries] = ()
    """Where the kernels of its atomic cleans may be found compiled."""
    user_kernels: Sequence[tuple[Launchable, KernelCode]] = ()
    """The kernels that may yet be changed, each with its code as it is now."""
    user_tiling: FollowedFunction | None = None
    """The tiling function of the user or package, through which the implementation's tiling goes."""
    vector_width: int | None = None
    """The vector width of its binaries, if they were built beforehand."""
    source: Implementation | None = None
    """The implementation as the user registered it, if it is the user's."""
    is_backends: bool = False
    """Whether the backend registered the implementation."""
