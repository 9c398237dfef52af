"""What a round costs beyond its training, with real processes over Flower and TLS."""

from pathlib import Path

from benchmarks.timing.bench import Bench, Figures, seconds
from benchmarks.tiny import write_backbone, write_pictures
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround.rest.client import Client
from wardround_cli.demo.federation import Federation
from wardround_client import coordinator
from wardround_client.consent.policy import DEFAULT_POLICY
from wardround_client.consent.proposal import Accepted, propose
from wardround_client.dataset.domain import open_domain

SITES = 20
_LABELS = ["a", "b"]


def overhead(bench: Bench) -> Figures:
    """A second site's round, and a twentieth's, in which all earlier sites judge. They all share this machine."""
    backbone = write_backbone(bench.scratch / "tiny")
    recipe = Recipe(epochs=1, max_rank=8)
    study = Study(name="overhead", kind="image", size_px=32, backbone=str(backbone), labels=_LABELS, recipe=recipe)
    few, many = (_last_round_s(bench.scratch / f"federation-{count}", study, count) for count in (2, SITES))
    return {"seconds": few, "twenty_sites_seconds": many, "twenty_sites_growth": many / few}


def _last_round_s(root: Path, study: Study, count: int) -> float:
    root.mkdir()
    federation = Federation(root, [f"site-{number}" for number in range(count)])
    try:
        with federation.start() as client:
            client.create_study(study)
            for seed, (name, site) in enumerate(federation.sites.items()):
                folder = root / "data" / name
                write_pictures(folder, _LABELS, seed)
                pinned = coordinator.fetch_study(site, study.name)
                domain = open_domain(folder, study, pinned.labels, site.cache)
                offered = coordinator.offer(site, study.name, "main", folder, domain)
                coordinator.approve(site, propose(site, offered, pinned, domain, DEFAULT_POLICY), Accepted())
            federation.wait_for_sites(client)
            *earlier, last = (f"{name}/main" for name in federation.sites)
            _publish(client, earlier)
            return seconds(lambda: _publish(client, [last]))
    finally:
        federation.stop()


def _publish(client: Client, domains: list[str]) -> None:
    round_ = client.wait_for_round("overhead", client.start_round("overhead", domains).number)
    if round_.state != "succeeded" or any(result.absent for result in client.version("overhead").domains):
        raise RuntimeError(f"The round was not published with every site in it: {round_}")
