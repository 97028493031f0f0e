"""Define teams, which are subsets of the PEs, and contexts, which order transfers independently."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opdock.shmem import checks
from opdock.shmem.constants import CTX
from opdock.shmem.errors import BadArgumentError, InvalidHandleError, WrongTypeError
from opdock.shmem.groups import Group, collective_call
from opdock.shmem.job import Job, current

SYNC = collective_call("sync")
_ctx_ids = itertools.count(1)


class Team:
    """A handle of some of the job's PEs, which it numbers from 0. An invalid team is false.

    Args:
        team: Another handle of the same team. By default the new handle is invalid.

    Raises:
        ArgumentError: If `team` is no `Team`. Every method but `destroy` raises it on an invalid team.
    """

    def __init__(self, team: "Team | None" = None) -> None:
        if not isinstance(team, Team | None):
            raise WrongTypeError(f"team is {team!r}; give a Team, or None for an invalid one")
        self._handle: Group | str | None = None if team is None else team._handle

    def __eq__(self, other: object) -> bool:
        return self._handle is other._handle if isinstance(other, Team) else NotImplemented

    def __bool__(self) -> bool:
        return not self._handle.is_destroyed if isinstance(self._handle, Group) else bool(self._handle)

    def __repr__(self) -> str:
        name = f"of PEs {list(self._handle.members)}" if isinstance(self._handle, Group) else self._handle
        return f"<Team {name if self else 'invalid'}>"

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:  # a PE that is failing enters no collective
            self.destroy()

    def my_pe(self) -> int:
        """Return this PE's number in the team."""
        return group_of(self).me

    def n_pes(self) -> int:
        """Return the number of PEs in the team."""
        return len(group_of(self).members)

    def get_config(self) -> dict[str, int]:
        """Return a copy of the team's options, by name."""
        return dict(group_of(self).config)

    def translate_pe(self, pe: int | None = None, team: "Team | None" = None) -> int:
        """Find the number that one of this team's PEs has in another team.

        Args:
            pe: Its number in this team. By default it is the calling PE.
            team: The other team, or None for the world.

        Returns:
            Its number there, or -1 if it is no member or that team is invalid.

        Raises:
            ArgumentError: If this team is invalid, or an argument is wrong.
        """
        ours = group_of(self)
        member = ours.members[ours.me if pe is None else checks.integer("pe", pe, 0, len(ours.members) - 1)]
        theirs = () if isinstance(team, Team) and not team else group_of(team).members
        return theirs.index(member) if member in theirs else -1

    def split_strided(
        self,
        start: int = 0,
        stride: int = 1,
        size: int | None = None,
        config: Mapping[str, int] | None = None,
        **kwargs: int,
    ) -> "Team":
        """Make a team of evenly spaced PEs of this one. This call is collective.

        Args:
            start: The first member's number in this team.
            stride: The distance between two members.
            size: The number of members. By default there are as many as fit.
            config: The new team's options. The only one is `num_contexts`.
            **kwargs: The same options, as keywords.

        Returns:
            The new team, or an invalid one on a PE that is left out.

        Raises:
            ArgumentError: If the team is invalid, or an argument is wrong.
            JobError: If the PEs' calls differ, or a PE has failed or left.
            OutOfMemoryError: If there are too many teams.
        """
        parent, options = group_of(self), _checked_config(config, kwargs)
        start = checks.integer("start", start, 0, len(parent.members) - 1)
        members = range(start, len(parent.members), checks.integer("stride", stride, 1))
        members = members if size is None else members[: checks.integer("size", size, 1, len(members))]
        split = collective_call(f"split_strided({start}, {members.step}, {len(members)})")
        return _new_team(current.job.groups.split(parent, split, [members])[0], options)

    def split_2d(
        self, x_range: int, config: Mapping[str, int] | None = None, **kwargs: int
    ) -> tuple["Team", "Team"]:
        """Arrange the team as a grid, and make a team of each row and column. This call is collective.

        Args:
            x_range: The number of consecutive PEs in a row. The last row may have fewer.
            config: The new teams' options. The only one is `num_contexts`.
            **kwargs: The same options, as keywords.

        Returns:
            This PE's row and its column.

        Raises:
            ArgumentError: If the team is invalid, or an argument is wrong.
            JobError: If the PEs' calls differ, or a PE has failed or left.
            OutOfMemoryError: If there are too many teams.
        """
        parent, options = group_of(self), _checked_config(config, kwargs)
        everyone = range(len(parent.members))
        width = min(checks.integer("x_range", x_range, 1), len(everyone))
        x = parent.me % width
        parts = everyone[parent.me - x :][:width], everyone[x::width]
        row, column = current.job.groups.split(parent, collective_call(f"split_2d({width})"), parts)
        return _new_team(row, options), _new_team(column, options)

    def create_ctx(self, options: int = 0) -> "Ctx":
        """Create a context that numbers PEs as this team does.

        Args:
            options: Any of the `CTX` flags, which change nothing here.

        Returns:
            The new context.

        Raises:
            ArgumentError: If the team is invalid, or the options are unknown.
        """
        return Ctx.create(options, self)

    def sync(self) -> None:
        """Wait for the team's PEs. This completes no transfer.

        Raises:
            JobError: If the PEs' calls differ, or a PE has failed or left.
        """
        group_of(self).barrier(SYNC)

    def destroy(self) -> None:
        """Complete this PE's transfers, and destroy the team. This call is collective.

        A predefined or an invalid team stays as it is.

        Raises:
            JobError: If the PEs' calls differ, or a PE has failed or left.
        """
        if self and isinstance(self._handle, Group):
            current.job.quiet_all()
            current.job.groups.destroy(self._handle)
        if self is not TEAM_WORLD and self is not TEAM_SHARED:
            self._handle = None


def _new_team(handle: Group | str | None, config: Mapping[str, int] | None = None) -> Team:
    team = Team()
    team._handle = handle
    if isinstance(handle, Group) and config:
        handle.config.update(config)
    return team


def _checked_config(config: Any, more: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(config, Mapping | None) or {*(config or ()), *more} - {"num_contexts"}:
        raise BadArgumentError(f"the team's options are {config or more!r}; the only one is num_contexts")
    return {name: checks.integer(name, value, 0) for name, value in {**(config or {}), **more}.items()}


def group_of(team: Team | None) -> Group:
    """Return the group behind a team's handle, or the world's for None."""
    if team is None:
        return current.job.world
    if not isinstance(team, Team):
        raise WrongTypeError(f"team is {team!r}; give a Team, or None for the world")
    if not team:
        raise InvalidHandleError(
            "the team is invalid: this PE is no member, or it was destroyed; test it with `if team:`"
        )
    groups = current.job.groups
    if isinstance(team._handle, Group):
        return team._handle
    return groups.world if team == TEAM_WORLD else groups.shared


TEAM_WORLD, TEAM_SHARED, TEAM_INVALID = _new_team("world"), _new_team("shared"), Team()


@dataclass(eq=False)
class _CtxState:
    """The state that all handles of one context share. The default context has the number 0."""

    number: int
    team: Team
    is_destroyed: bool = False


class Ctx:
    """A handle of a context, whose transfers are ordered and completed apart from those of others.

    It numbers PEs as its team does. An invalid context is false.

    Args:
        ctx: Another handle of the same context. By default the new handle is invalid.

    Raises:
        ArgumentError: If `ctx` is no `Ctx`.
    """

    def __init__(self, ctx: "Ctx | None" = None) -> None:
        if not isinstance(ctx, Ctx | None):
            raise WrongTypeError(f"ctx is {ctx!r}; give a Ctx, or None for an invalid one")
        self._state: _CtxState | None = None if ctx is None else ctx._state

    def __eq__(self, other: object) -> bool:
        return self._state is other._state if isinstance(other, Ctx) else NotImplemented

    def __bool__(self) -> bool:
        return self._state is not None and not self._state.is_destroyed and bool(self._state.team)

    def __repr__(self) -> str:
        return f"<Ctx {self._state.number if self and self._state else 'invalid'}>"

    def __enter__(self) -> "Ctx":
        return self

    def __exit__(self, *error: object) -> None:
        self.destroy()

    @staticmethod
    def create(options: int = 0, team: Team | None = None) -> "Ctx":
        """Create a context.

        Args:
            options: Any of the `CTX` flags, which change nothing here.
            team: The team whose numbering it uses, or None for the world.

        Returns:
            The new context.

        Raises:
            ArgumentError: If the team is invalid, or the options are unknown.
        """
        checks.integer("options", options, 0, sum(CTX))
        group_of(team)
        return _new_ctx(_CtxState(next(_ctx_ids), Team(team or TEAM_WORLD)))

    def get_team(self) -> Team:
        """Return the context's team.

        Raises:
            ArgumentError: If the context is invalid.
        """
        team = _state_of(self).team
        return next((each for each in (TEAM_WORLD, TEAM_SHARED) if each == team), None) or Team(team)

    def fence(self) -> None:
        """Order the context's puts and atomics, as `shmem.fence(ctx)` does."""
        fence(self)

    def quiet(self) -> None:
        """Complete the context's transfers, as `shmem.quiet(ctx)` does."""
        quiet(self)

    def destroy(self) -> None:
        """Complete the context's transfers, and destroy it. The default context stays as it is."""
        if self and self._state and self._state.number:
            quiet(self)
            self._state.is_destroyed = True
        if self is not CTX_DEFAULT:
            self._state = None


def _new_ctx(state: _CtxState) -> Ctx:
    ctx = Ctx()
    ctx._state = state
    return ctx


def _state_of(ctx: Ctx) -> _CtxState:
    if not isinstance(ctx, Ctx):
        raise WrongTypeError(f"ctx is {ctx!r}; give a Ctx, or None for the default")
    if not ctx or not ctx._state:
        raise InvalidHandleError("the context is invalid, or it or its team was destroyed; create another")
    return ctx._state


CTX_DEFAULT, CTX_INVALID = _new_ctx(_CtxState(0, TEAM_WORLD)), Ctx()


def route(job: Job, pe: Any, ctx: Ctx | None) -> tuple[int, int]:
    """Check a PE's number in a context, and return its number in the world and the context's id."""
    if ctx is None:
        return checks.integer("pe", pe, 0, job.n_pes - 1), 0
    members = group_of((state := _state_of(ctx)).team).members
    return members[checks.integer("pe", pe, 0, len(members) - 1)], state.number


def fence(ctx: Ctx | None = None) -> None:
    """Make the context's earlier puts and atomics land at each PE before its later ones.

    Args:
        ctx: The context, or None for the default. On `CTX_INVALID` the call does nothing.

    Raises:
        ArgumentError: If `ctx` is no context, or was destroyed through another handle or with its team.
    """
    if ctx is None or ctx != CTX_INVALID:
        current.job.delivery.fence(0 if ctx is None else _state_of(ctx).number)


def quiet(ctx: Ctx | None = None) -> None:
    """Wait until all of the context's earlier transfers have landed.

    Args:
        ctx: The context, or None for the default. On `CTX_INVALID` the call does nothing.

    Raises:
        ArgumentError: If `ctx` is no context, or was destroyed through another handle or with its team.
    """
    if ctx is None or ctx != CTX_INVALID:
        current.job.delivery.quiet(0 if ctx is None else _state_of(ctx).number)
