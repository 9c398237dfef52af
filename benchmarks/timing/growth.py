"""How commands, routes and the arithmetic grow when their job does, and how fast the command starts."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from fastapi.testclient import TestClient

from benchmarks.timing.bench import TRUSTING, Bench, Figures, in_turn
from benchmarks.tiny import write_backbone, write_pictures
from wardround.files import read_line
from wardround.learning.estimate import Estimate
from wardround.learning.exposure import SecretNoise
from wardround.learning.merge import merge_b
from wardround.learning.own_model import alone, own_classifier
from wardround.learning.releases import MAX_AXES, project, summarise
from wardround.learning.statistics import Sample
from wardround.model.vit.adapter import DynamicRank, active_factors, expand_factors
from wardround.protocol.domains import DomainOffer, DomainRef
from wardround.protocol.evaluations import DomainEvaluation
from wardround.protocol.recipe import Recipe
from wardround.protocol.replies import Summary
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.study import Study
from wardround.protocol.tasks import Statistics
from wardround_cli.demo import phantoms
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation, Version
from wardround_client.consent.trade import exposure_limit
from wardround_server.api.app import create_app
from wardround_server.console.card import contents_of
from wardround_server.console.pages import templates
from wardround_server.flower.link import Link
from wardround_server.rounds.evaluation import evaluate
from wardround_server.service import Coordinator
from wardround_server.state import StateFolder
from wardround_server.store import studies, versions
from wardround_server.store.tables import DomainRow, RoundRow, SiteRow, now

TIMES = 10
_CLASSES = 7
_FEATURES = 2304
Work = Callable[[], object]


@dataclass(frozen=True)
class _Taught:
    """A version of one site, and that site's evaluation of it."""

    version: Version
    evaluation: DomainEvaluation


def growth(bench: Bench) -> Figures:
    """A growth over ten means that something grows faster than its job."""
    taught, figures = _teach(bench.scratch / "growth"), {}
    with ExitStack() as stack:
        usual, large = (dict(_works(bench.scratch / f"growth-{size}", size, taught, stack)) for size in (1, TIMES))
        for name in usual:
            times = in_turn({"usual": usual[name], "large": large[name]}, turns=3)
            figures |= {f"{name}_s": times["usual"], f"{name}_growth": times["large"] / times["usual"]}
    starts = in_turn({"help_s": _command("--help"), "client_start_s": _command("study", "list", "--help")}, turns=5)
    return {"worst_growth": max(figures[f"{name}_growth"] for name in usual), **figures, **starts}


def _works(folder: Path, size: int, taught: _Taught, stack: ExitStack) -> Iterator[tuple[str, Work]]:
    """Usually 1,000 cases to check or evaluate, 100 to predict, 100 slices, 500 patients at a site, and 5 sites, rounds
    and versions with 7 classes.
    """
    model = taught.version
    for name, cases in (("check", 1000), ("predict", 100)):
        write_pictures(folder / name, ["a", "b"], 0, ["train"] * (cases * size // 2))
    yield "site_check", _command("site", "check", folder / "check", "--state", folder / "site", "--json")
    yield "predict", _command("predict", "--model", model.folder, "--json", *(folder / "predict").glob("*.png"))
    yield "evaluate", functools.partial(_evaluate, folder / "check", model)
    yield "report", functools.partial(_report, taught, sites=5 * size)
    yield "noise", functools.partial(_release, _patients(500 * size))
    yield "own_model", functools.partial(_own_model, _patients(500 * size))
    scanner = phantoms.Scanner("long", 1, 1, "LPS", (2.0, 2.0, 1.56 / size), 900, gamma=1.0, noise=0.02, bias=0.1)
    voxels = phantoms.scan(scanner, phantoms.LESIONS["cyst"], np.random.default_rng(0))
    phantoms.write_series(folder / "series", voxels, scanner, "phantom")
    yield "inspect", _command("inspect", folder / "series")
    yield "merge_sites", functools.partial(_merge, sites=5 * size, classes=_CLASSES)
    yield "merge_classes", functools.partial(_merge, sites=5, classes=_CLASSES * size)
    client = _coordinator(folder / "coordinator", 5 * size, model.manifest, stack)
    for name in ("sites", "studies/growth/domains", "studies/growth/rounds", "studies/growth/models"):
        yield f"list_{name.rpartition('/')[2]}", lambda name=name: client.get(f"/v1/{name}").raise_for_status()


def _command(*arguments: object) -> Work:
    command = [sys.executable, "-m", "wardround_cli", *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def _teach(folder: Path) -> _Taught:
    """With a tiny backbone, which leaves all but the network to be seen."""
    write_pictures(folder / "site", ["a", "b"], 0, ["train", "test"] * 50)
    backbone, recipe = write_backbone(folder / "backbone"), Recipe(epochs=0, max_rank=8)
    study = Study(name="growth", kind="image", size_px=32, backbone=str(backbone), recipe=recipe)
    simulation = Simulation(DataFolder(study, {"site": folder / "site"}, None), folder / "state", TRUSTING)
    [version], [arrival] = simulation.run(), simulation.arrivals
    [evaluation] = evaluate(arrival.study, 2, [arrival.ref], simulation.sites, version.folder).domains
    return _Taught(version, evaluation)


def _evaluate(cases: Path, model: Version) -> None:
    with TemporaryDirectory() as state:
        _command("evaluate", cases, "--model", model.folder, "--state", state, "--json")()


def _report(taught: _Taught, sites: int) -> None:
    manifest = taught.version.manifest
    renamed = [{"domain": DomainRef(site=f"site-{number}", name="main", digest="0" * 64)} for number in range(sites)]
    results = tuple(manifest.domains[0].model_copy(update=each) for each in renamed)
    evaluations = [taught.evaluation.model_copy(update=each) for each in renamed]
    contents = contents_of(manifest.model_copy(update={"domains": results}), evaluations=evaluations)
    templates.get_template("report.html").render(style="", policy="", **contents)


def _patients(count: int) -> Sample:
    """Embeddings as wide as the default's, which vary far more along some axes than along others, as real ones do."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(count) % _CLASSES
    means = torch.randn(_CLASSES, _FEATURES, generator=generator) / 200
    offsets = torch.randn(count, _FEATURES, generator=generator) / torch.arange(10, 10 + _FEATURES)
    return Sample(means[labels] + offsets, labels, torch.arange(count), parts=3)


def _release(patients: Sample) -> None:
    """A site's two releases under the default policy, with the noise that it measures for them."""
    limit, noise = exposure_limit("standard"), SecretNoise(b"")
    summary = summarise(patients, _CLASSES, "standard", limit, noise)
    project(patients, _CLASSES, Estimate([Statistics(summary=summary)]).basis_for(0), limit, noise)


def _own_model(patients: Sample) -> None:
    published, held_out = alone(_patients(100), _CLASSES, Recipe().prior_weight), patients.patients % 8 == 0
    own_classifier(published, patients.where(~held_out), patients.where(held_out), _CLASSES, Recipe().prior_weight)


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
