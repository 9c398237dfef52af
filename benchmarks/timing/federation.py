"""What a round costs beyond its training, with real processes over Flower and TLS."""

import time
from pathlib import Path

from benchmarks.timing.bench import Bench, Figures, seconds
from benchmarks.tiny import write_backbone, write_pictures
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround_cli.api import Api
from wardround_cli.demo.federation import Federation
from wardround_cli.site import calls as site_calls
from wardround_client.consent.policy import DEFAULT_POLICY
from wardround_client.consent.proposal import propose
from wardround_client.dataset.domain import open_domain

TARGET_S = 45
SITES = 20
_LABELS = ["a", "b"]
_ROUNDS = "/v1/studies/overhead/rounds"


def overhead(bench: Bench) -> Figures:
    """A second site's round, and a twentieth's, in which all earlier sites refresh. They all share this machine.

    The ratio is the target of 45 s over the time.
    """
    backbone = write_backbone(bench.scratch / "tiny")
    recipe = Recipe(epochs=1, max_rank=8)
    study = Study(name="overhead", kind="image", size_px=32, backbone=str(backbone), labels=_LABELS, recipe=recipe)
    few, many = (_last_round_s(bench.scratch / f"federation-{count}", study, count) for count in (2, SITES))
    return {"ratio": TARGET_S / few, "seconds": few, "twenty_sites_seconds": many, "twenty_sites_growth": many / few}


def _last_round_s(root: Path, study: Study, count: int) -> float:
    root.mkdir()
    federation = Federation(root, [f"site-{number}" for number in range(count)])
    try:
        with federation.start() as api:
            api.post("/v1/studies", study.model_dump(mode="json"))
            for seed, (name, site) in enumerate(federation.sites.items()):
                write_pictures(folder := root / "data" / name, _LABELS, seed)
                pinned = site_calls.fetch_study(site, study.name)
                domain = open_domain(folder, study, pinned.labels, site.cache)
                offered = site_calls.offer(site, study.name, "main", folder, domain)
                site_calls.approve(site, propose(site, offered, pinned, domain, DEFAULT_POLICY))
            federation.wait_for_sites(api)
            *earlier, last = (f"{name}/main" for name in federation.sites)
            _publish(api, earlier)
            return seconds(lambda: _publish(api, [last]))
    finally:
        federation.stop()


def _publish(api: Api, domains: list[str]) -> None:
    number = api.post(_ROUNDS, {"domains": domains})["number"]
    while not (round_ := api.get(f"{_ROUNDS}/{number}"))["ended_at"]:
        time.sleep(0.1)
    results = api.get(f"/v1/studies/overhead/models/{number}")["domains"] if round_["state"] == "succeeded" else None
    if not results or any(result["absent"] for result in results):
        raise RuntimeError(f"The round was not published with every site in it: {round_}")
