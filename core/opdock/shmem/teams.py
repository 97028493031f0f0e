"""Teams and contexts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opdock.shmem import checks
from opdock.shmem.constants import CTX
from opdock.shmem.errors import BadArgumentError, InvalidHandleError, WrongTypeError
from opdock.shmem.groups import Group, call
from opdock.shmem.job import Job, current

SYNC = call("sync")
_lane_numbers = itertools.count(1)


class Team:
    """Some of the job's PEs, numbered from 0. `Team(other)` is another handle of the same team."""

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
        return group_of(self).me

    def n_pes(self) -> int:
        return len(group_of(self).members)

    def get_config(self) -> dict[str, int]:
        return dict(group_of(self).config)

    def translate_pe(self, pe: int | None = None, team: "Team | None" = None) -> int:
        """The number of our `pe` in another team, by default the world, or -1 if it is no member."""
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
        """Collective. The PEs that are left out get an invalid team."""
        parent, options = group_of(self), _checked_config(config, kwargs)
        start = checks.integer("start", start, 0, len(parent.members) - 1)
        members = range(start, len(parent.members), checks.integer("stride", stride, 1))
        members = members if size is None else members[: checks.integer("size", size, 1, len(members))]
        split = call(f"split_strided({start}, {members.step}, {len(members)})")
        return _team(current.job.groups.split(parent, split, [members])[0], options)

    def split_2d(
        self, x_range: int, config: Mapping[str, int] | None = None, **kwargs: int
    ) -> tuple["Team", "Team"]:
        """Collective. This PE's row, of `x_range` consecutive PEs or the rest, and its column."""
        parent, options = group_of(self), _checked_config(config, kwargs)
        everyone = range(len(parent.members))
        width = min(checks.integer("x_range", x_range, 1), len(everyone))
        x = parent.me % width
        parts = everyone[parent.me - x :][:width], everyone[x::width]
        row, column = current.job.groups.split(parent, call(f"split_2d({width})"), parts)
        return _team(row, options), _team(column, options)

    def create_ctx(self, options: int = 0) -> "Ctx":
        return Ctx.create(options, self)

    def sync(self) -> None:
        group_of(self).meet(SYNC)

    def destroy(self) -> None:
        """Collective. It leaves the predefined teams as they are."""
        if self and isinstance(self._handle, Group):
            current.job.quiet_all()
            current.job.groups.destroy(self._handle)
        if self is not TEAM_WORLD and self is not TEAM_SHARED:
            self._handle = None


def _team(handle: Group | str | None, config: Mapping[str, int] | None = None) -> Team:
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


TEAM_WORLD, TEAM_SHARED, TEAM_INVALID = _team("world"), _team("shared"), Team()


@dataclass(eq=False)
class _Lane:
    number: int
    team: Team
    is_destroyed: bool = False


class Ctx:
    """Transfers that are ordered and completed apart from others. It numbers PEs as its team does."""

    def __init__(self, ctx: "Ctx | None" = None) -> None:
        if not isinstance(ctx, Ctx | None):
            raise WrongTypeError(f"ctx is {ctx!r}; give a Ctx, or None for an invalid one")
        self._lane: _Lane | None = None if ctx is None else ctx._lane

    def __eq__(self, other: object) -> bool:
        return self._lane is other._lane if isinstance(other, Ctx) else NotImplemented

    def __bool__(self) -> bool:
        return self._lane is not None and not self._lane.is_destroyed and bool(self._lane.team)

    def __repr__(self) -> str:
        return f"<Ctx {self._lane.number if self and self._lane else 'invalid'}>"

    def __enter__(self) -> "Ctx":
        return self

    def __exit__(self, *error: object) -> None:
        self.destroy()

    @staticmethod
    def create(options: int = 0, team: Team | None = None) -> "Ctx":
        """The options are promises of the caller's, which change nothing here."""
        checks.integer("options", options, 0, sum(CTX))
        group_of(team)
        return _ctx(_Lane(next(_lane_numbers), Team(team or TEAM_WORLD)))

    def get_team(self) -> Team:
        team = _lane_of(self).team
        return next((each for each in (TEAM_WORLD, TEAM_SHARED) if each == team), None) or Team(team)

    def fence(self) -> None:
        fence(self)

    def quiet(self) -> None:
        quiet(self)

    def destroy(self) -> None:
        """After a quiet. It leaves the default context as it is."""
        if self and self._lane and self._lane.number:
            quiet(self)
            self._lane.is_destroyed = True
        if self is not CTX_DEFAULT:
            self._lane = None


def _ctx(lane: _Lane) -> Ctx:
    ctx = Ctx()
    ctx._lane = lane
    return ctx


def _lane_of(ctx: Ctx) -> _Lane:
    if not isinstance(ctx, Ctx):
        raise WrongTypeError(f"ctx is {ctx!r}; give a Ctx, or None for the default")
    if not ctx or not ctx._lane:
        raise InvalidHandleError("the context is invalid, or it or its team was destroyed; create another")
    return ctx._lane


CTX_DEFAULT, CTX_INVALID = _ctx(_Lane(0, TEAM_WORLD)), Ctx()


def route(job: Job, pe: Any, ctx: Ctx | None) -> tuple[int, int]:
    """The PE's number in the world, and the lane."""
    if ctx is None:
        return checks.integer("pe", pe, 0, job.n_pes - 1), 0
    members = group_of((lane := _lane_of(ctx)).team).members
    return members[checks.integer("pe", pe, 0, len(members) - 1)], lane.number


def fence(ctx: Ctx | None = None) -> None:
    """At each PE, earlier puts and atomics land before later ones. On `CTX_INVALID` it does nothing."""
    if ctx is None or ctx != CTX_INVALID:
        current.job.delivery.fence(0 if ctx is None else _lane_of(ctx).number)


def quiet(ctx: Ctx | None = None) -> None:
    """Wait until all earlier transfers have landed. On `CTX_INVALID` it does nothing."""
    if ctx is None or ctx != CTX_INVALID:
        current.job.delivery.quiet(0 if ctx is None else _lane_of(ctx).number)
