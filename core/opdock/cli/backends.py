"""`opdock backends`."""

import contextlib
import dataclasses
import json
import sys
from collections import Counter
from typing import Annotated, Any

import typer

from opdock import backends
from opdock.plugin import Error


def list_backends(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed backends, with their health."""
    chosen = backends.chosen_name()
    reports = [_report(name, name == chosen) for name in dict.fromkeys([*backends.installed(), chosen])]
    if as_json:
        print(json.dumps(reports, indent=2))
        return
    from rich.console import Console
    from rich.table import Table

    table = Table("", "Backend", "Health", "Details", box=None, pad_edge=False)
    for report in reports:
        kinds = Counter(
            f"{device['name']}, vectors of {device['vector_width']}" for device in report["devices"]
        )
        devices = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
        details = report["error"] or f"{report['summary']} ({devices or 'no device'})"
        table.add_row(
            "*" if report["chosen"] else "", report["name"], "ok" if report["ok"] else "broken", details
        )
    Console(markup=False, emoji=False, highlight=False).print(table)


def _report(name: str, is_chosen: bool) -> dict[str, Any]:
    report = {"name": name, "chosen": is_chosen, "ok": False, "error": None, "summary": "", "devices": []}
    backend = backends.Backend(name)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a plugin that prints must not spoil the JSON
            info = backend.load()
    except Error as error:
        return report | {"error": str(error)}
    backend.unload()
    return report | {
        "ok": True,
        "summary": info.summary,
        "devices": [dataclasses.asdict(d) for d in info.devices],
    }
