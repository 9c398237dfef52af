"""How commands, list routes and the merge grow when their job does, and how fast the command starts."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from fastapi.testclient import TestClient

from benchmarks.timing.bench import Bench, Figures, in_turn
from benchmarks.tiny import write_backbone, write_pictures
from wardround.files import read_line
from wardround.learning.estimate import Estimate
from wardround.learning.merge import merge_b
from wardround.learning.releases import MAX_AXES
from wardround.model.vit.adapter import DynamicRank, active_factors, expand_factors
from wardround.protocol.domains import DomainOffer, DomainRef
from wardround.protocol.recipe import Recipe
from wardround.protocol.replies import Summary
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.study import Study
from wardround.protocol.tasks import Statistics
from wardround_cli.demo import phantoms
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation, Version
from wardround_server.api.app import create_app
from wardround_server.flower.link import Link
from wardround_server.service import Coordinator
from wardround_server.state import StateFolder
from wardround_server.store import studies, versions
from wardround_server.store.tables import DomainRow, RoundRow, SiteRow, now

TIMES = 10
Work = Callable[[], object]


def growth(bench: Bench) -> Figures:
    """A growth over ten means that something grows faster than its job."""
    model, figures = _model(bench.scratch / "growth"), {}
    with ExitStack() as stack:
        usual, large = (dict(_works(bench.scratch / f"growth-{size}", size, model, stack)) for size in (1, TIMES))
        for name in usual:
            times = in_turn({"usual": usual[name], "large": large[name]}, turns=3)
            figures |= {f"{name}_s": times["usual"], f"{name}_growth": times["large"] / times["usual"]}
    starts = in_turn({"help_s": _command("--help"), "client_start_s": _command("study", "list", "--help")}, turns=5)
    return {"worst_growth": max(figures[f"{name}_growth"] for name in usual), **figures, **starts}


def _works(folder: Path, size: int, model: Version, stack: ExitStack) -> Iterator[tuple[str, Work]]:
    """Usually 1,000 cases to check, 100 to predict, 100 slices, and 5 sites, rounds and versions with 7 classes."""
    for name, cases in (("check", 1000), ("predict", 100)):
        write_pictures(folder / name, ["a", "b"], 0, ["train"] * (cases * size // 2))
    yield "site_check", _command("site", "check", folder / "check", "--state", folder / "site", "--json")
    yield "predict", _command("predict", "--model", model.folder, "--json", *(folder / "predict").glob("*.png"))
    scanner = phantoms.Scanner("long", 1, 1, "LPS", (2.0, 2.0, 1.56 / size), 900, gamma=1.0, noise=0.02, bias=0.1)
    voxels = phantoms.scan(scanner, phantoms.LESIONS["cyst"], np.random.default_rng(0))
    phantoms.write_series(folder / "series", voxels, scanner, "phantom")
    yield "inspect", _command("inspect", folder / "series")
    yield "merge_sites", functools.partial(_merge, sites=5 * size, classes=7)
    yield "merge_classes", functools.partial(_merge, sites=5, classes=7 * size)
    client = _coordinator(folder / "coordinator", 5 * size, model.manifest, stack)
    for name in ("sites", "studies/growth/domains", "studies/growth/rounds", "studies/growth/models"):
        yield f"list_{name.rpartition('/')[2]}", lambda name=name: client.get(f"/v1/{name}").raise_for_status()


def _command(*arguments: object) -> Work:
    command = [sys.executable, "-m", "wardround_cli", *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def _model(folder: Path) -> Version:
    """With a tiny backbone, which leaves all but the network to be seen."""
    write_pictures(folder / "site", ["a", "b"], seed=0)
    backbone, recipe = write_backbone(folder / "backbone"), Recipe(epochs=0, max_rank=8)
    study = Study(name="growth", kind="image", size_px=32, backbone=str(backbone), recipe=recipe)
    return next(Simulation(DataFolder(study, {"site": folder / "site"}, None), folder / "state").run())


def _merge(sites: int, classes: int) -> None:
    """The coordinator's arithmetic for ViT-B: the merged B, and the classifier from every site's statistics."""
    merge_b([expand_factors(*_factors())] * sites, [100] * sites, max_gain=2)
    Estimate([_statistics(seed, classes) for seed in range(sites)]).head(Recipe().prior_weight)


@functools.cache
def _statistics(seed: int, classes: int) -> Statistics:
    rows = np.random.default_rng(seed).standard_normal((classes + MAX_AXES, 3072), np.float32)
    counts = np.full(classes, 100)
    summary = Summary(
        policy="trusting",
        patients=counts,
        cases=counts,
        means=rows[:classes] / 40,
        deviations=np.zeros(classes, np.float32),
        axes=rows[classes:] / 400,
        within=2,
    )
    return Statistics(summary=summary)


@functools.cache
def _factors() -> tuple[torch.Tensor, ...]:
    recipe = Recipe()
    generator = torch.Generator().manual_seed(0)
    adapter = DynamicRank(torch.full((12, 4), 0.03), 768, recipe.max_rank, recipe.min_rank, generator)
    torch.nn.init.normal_(adapter.u, std=0.01, generator=generator)
    return active_factors(adapter, max_norms=torch.full((12, 4), 10.0))


def _coordinator(root: Path, count: int, like: Manifest, stack: ExitStack) -> TestClient:
    """With so many sites, each of which brought a domain in a round of its own. Nothing of it runs but the routes."""
    state = StateFolder(root)
    state.locks.mkdir(parents=True)
    service = Coordinator(state, Link(root, set, "https://localhost"), "https://localhost")
    stack.callback(service.database.close)
    results: list[DomainResult] = []
    with service.database.writing() as session:
        study = studies.create(session, "benchmark", like.study.settings, like.study.backbone_sha256)
        for number in range(1, count + 1):
            ref = DomainRef(site=f"site-{number}", name="main", digest="0" * 64)
            offer = DomainOffer(name=ref.name, approved=True, digest=ref.digest).model_dump(mode="json")
            session.add(SiteRow(name=ref.site, node_id=ref.site, enrolled_at=now()))
            session.flush()
            session.add(DomainRow(study=study.name, site=ref.site, name=ref.name, offer=offer, offered_at=now()))
            session.add(RoundRow(study=study.name, number=number, kind="arrival", domains=[ref.id], state="succeeded"))
            scores = {"confusion": ((9,) * 7,) * 7, "unfamiliar": (0,) * 7}
            results.append(like.domains[0].model_copy(update={"domain": ref, **scores}))
            versions.add(session, study, like.model_copy(update={"version": number, "domains": tuple(results)}), ())
    headers = {"Authorization": f"Bearer {read_line(state.admin_token_file)}"}
    return stack.enter_context(TestClient(create_app(service), headers=headers))
