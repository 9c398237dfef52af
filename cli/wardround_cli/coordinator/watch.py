"""Follows a round with progress bars."""

import time
from typing import Any

from wardround_cli.api import Api, Unreachable
from wardround_cli.bars import Bars
from wardround_cli.coordinator.connection import route
from wardround_cli.terminal import note

_POLL_S = 0.3
_RESTART_PATIENCE_S = 60


def watch_round(api: Api, study: str, number: int) -> dict[str, Any]:
    """Returns the round once it has ended, in whichever state. Outlasts a restart of the coordinator."""
    path = route("studies", study, "rounds", number)
    round_, said = api.get(path), None
    with Bars(f"Round {number}") as bars:
        while round_["state"] in ("queued", "running"):
            bars.retitle(f"Round {number}" + (" (queued)" if round_["state"] == "queued" else ""))
            if round_["note"] not in (None, said):
                note(said := round_["note"])
            for item in round_["progress"]:
                bars.advance_domain(item["domain"], item["activity"], item["done"], item["total"])
            time.sleep(_POLL_S)
            round_ = _get_patiently(api, path)
    return round_


def _get_patiently(api: Api, path: str) -> dict[str, Any]:
    deadline = time.monotonic() + _RESTART_PATIENCE_S
    while True:
        try:
            return api.get(path)
        except Unreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)
