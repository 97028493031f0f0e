"""What ran on a device and for how long, as a table and as a timeline."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from opdock.kernels.binaries.files import FilePath, checked_path, write_whole
from opdock.plugin import LaunchConfig
from opdock.runtime.support.text import printable

HOST = "host"
"""The stream of the copies that are made at once."""
Placement = Literal["device", "host", "fallback"]


@dataclass(frozen=True)
class ProfileRecord:
    """One launch, copy or other command of a stream. Times are in seconds, from the start of the profile."""

    name: str
    """The op type, if it is an operator's."""
    kind: Literal["launch", "copy", "other"]
    stream: str
    start: float
    duration: float
    placement: Placement
    kernel: str | None = None
    tiling_key: int | None = None
    node: str | None = None
    """The model's node. Nodes that are fused go by the name of the last."""
    block_dim: int | None = None
    config: LaunchConfig | None = None


class Profile:
    """The records of a `with` block, from its end on. As a string it is a table of the time by operator."""

    def __init__(self) -> None:
        self.records: list[ProfileRecord] = []

    def __str__(self) -> str:
        times: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for each in self.records:
            if each.kind != "other":
                key = "-" if each.tiling_key is None else str(each.tiling_key)
                times[each.name, each.kernel or "-", key, each.placement].append(each.duration)
        total = sum(map(sum, times.values()))
        rows = [("operator", "kernel", "tiling key", "placement", "calls", "total ms", "mean us", "share")]
        for names, durations in sorted(times.items(), key=lambda item: -sum(item[1])):
            figures = (
                f"{len(durations)}",
                f"{sum(durations) * 1e3:.3f}",
                f"{sum(durations) / len(durations) * 1e6:.1f}",
                f"{sum(durations) / (total or 1):.1%}",
            )
            rows.append((*map(printable, names), *figures))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<><>>>>", widths, strict=True))
        return "\n".join(layout.format(*row) for row in rows)

    def write_trace(self, path: FilePath) -> None:
        """Write a timeline in the Trace Event format, which Perfetto opens, with a track for each stream."""
        text = json.dumps({"traceEvents": [*self._events()]})
        write_whole(checked_path(path, "the trace"), lambda draft: draft.write_text(text))

    def _events(self) -> Iterator[dict[str, Any]]:
        tracks = {name: i for i, name in enumerate(dict.fromkeys(each.stream for each in self.records), 1)}
        yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "opdock"}}
        for name, track in tracks.items():
            yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
        for each in self.records:
            yield {
                "ph": "X",
                "pid": 1,
                "tid": tracks[each.stream],
                "name": each.name,
                "cat": each.kind,
                "ts": round(each.start * 1e6, 3),
                "dur": round(each.duration * 1e6, 3),
                "args": _details(each),
            }


def _details(record: ProfileRecord) -> dict[str, Any]:
    details = {
        name: getattr(record, name) for name in ("placement", "kernel", "tiling_key", "node", "block_dim")
    }
    if config := record.config:
        details |= {
            name: getattr(config, name).name.lower() for name in ("schedule_mode", "engine", "exec_mode")
        }
        details["prefetch"] = config.prefetch
    return {name: value for name, value in details.items() if value is not None}
