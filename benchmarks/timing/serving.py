"""Predictions: through HTTP beside the peers, and after 20 sites beside after one."""

import functools
import os
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.timing.bench import TRUSTING, Bench, Figures, in_turn, seconds, with_ratios
from benchmarks.timing.peer_models import peer_models
from benchmarks.tiny import write_pictures
from wardround.files import read_line
from wardround.model.predictor import Predictor
from wardround.model.version import read_manifest
from wardround.processes import LOOPBACK, free_port
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation
from wardround_server.rounds.run import run_round
from wardround_server.state import StateFolder

CLIENTS = 16
SITES = 20
# The same model in float32. A peer is as accurate as that if it loses no more than so many points.
_FLOATS = "onnxruntime"
_MOST_POINTS_LOST = 0.5
_LATENCY_REQUESTS = 40
_REQUESTS_A_TURN = {1: 5, CLIENTS: 64}
_START_S = 300


@dataclass
class Server:
    process: subprocess.Popen
    post: Callable[[bytes], httpx.Response]
    busy_s: float = 0
    responses: list[httpx.Response] = field(default_factory=list)

    def load(self, pictures: Sequence[bytes], clients: int) -> None:
        """Each client asks again once it is answered."""
        with ThreadPoolExecutor(clients) as pool:
            self.busy_s += seconds(lambda: self.responses.extend(pool.map(self.post, pictures)))

    def warm_up(self, pictures: Sequence[bytes], clients: int) -> None:
        self.load(pictures, clients)
        self.busy_s, self.responses = 0, []

    @property
    def labels(self) -> np.ndarray:
        """The likeliest class of each answer. An error stops the benchmark."""
        return np.array([each.raise_for_status().json()["classes"][0]["label"] for each in self.responses])


def latency(bench: Bench) -> Figures:
    _, figures = _compare(bench, bench.rows("test", min(bench.cases or _LATENCY_REQUESTS, _LATENCY_REQUESTS)), 1)
    ratios = {name: figures[f"{name}_median_ms"] / figures["ours_median_ms"] for name in bench.peers}
    return with_ratios(ratios, figures)


def throughput(bench: Bench) -> Figures:
    """The same answers give each server's accuracy."""
    rows = bench.rows("test", bench.cases)
    servers, figures = _compare(bench, rows, CLIENTS)
    truth = np.array([label for _, label in rows])
    accuracies = {name: 100 * float(np.mean(server.labels == truth)) for name, server in servers.items()}
    figures |= {f"{name}_accuracy": accuracy for name, accuracy in accuracies.items()}
    if _FLOATS in servers:
        for name, server in servers.items():
            figures[f"{name}_same_label"] = 100 * float(np.mean(server.labels == servers[_FLOATS].labels))
        least = accuracies[_FLOATS] - _MOST_POINTS_LOST
        figures["as_accurate_as_floats"] = [name for name, accuracy in accuracies.items() if accuracy >= least]
    return with_ratios({name: figures["ours_per_s"] / figures[f"{name}_per_s"] for name in bench.peers}, figures)


def sites(bench: Bench) -> Figures:
    """A prediction after one site, and after 20."""
    folders = {f"site-{number}": bench.scratch / "sites" / str(number) for number in range(SITES)}
    for seed, folder in enumerate(folders.values()):
        write_pictures(folder, ["a", "b"], seed, ["train"] * 5 + ["val"] * 5 * (seed == 0))
    study = Study(name="sites", kind="image", labels=["a", "b"], recipe=Recipe(epochs=1))
    simulation = Simulation(DataFolder(study, folders, None), bench.scratch / "sites-state", TRUSTING)
    predictors = {}
    for count in (1, SITES):
        refs, folder = [each.ref for each in simulation.arrivals[:count]], simulation.folder / str(count)
        run_round(simulation.arrivals[0].study, 1, refs, simulation.sites, None, folder)
        predictors[count] = Predictor(folder)
    case = {"path": next(folders["site-0"].glob("*.png"))}
    times = in_turn({count: functools.partial(each.predict, case) for count, each in predictors.items()}, turns=60)
    return {"one_site_ms": 1e3 * times[1], "twenty_sites_ms": 1e3 * times[SITES]}


def _compare(bench: Bench, rows: Sequence[tuple[Path, str]], clients: int) -> tuple[dict[str, Server], Figures]:
    """Every server answers all the `rows`, a few at a time and in turn."""
    pictures, step = [path.read_bytes() for path, _ in rows], _REQUESTS_A_TURN[clients]
    models = peer_models(bench, bench.model, bench.peers)
    with ExitStack() as stack:
        servers = {"ours": stack.enter_context(our_server(bench.model, bench.scratch / "serve"))}
        servers |= {name: stack.enter_context(_peer(name, models)) for name in bench.peers}
        for server in servers.values():
            server.warm_up(pictures[: clients + 2], clients)
        for start in range(0, len(pictures), step):
            for server in servers.values():
                server.load(pictures[start : start + step], clients)
        memory_gb = psutil.Process(servers["ours"].process.pid).memory_info().rss / 1e9
    figures: Figures = {"cases": len(rows), "ours_memory_gb": memory_gb}
    for name, server in servers.items():
        times_ms = [1e3 * each.raise_for_status().elapsed.total_seconds() for each in server.responses]
        figures[f"{name}_per_s"] = len(rows) / server.busy_s
        figures[f"{name}_median_ms"], figures[f"{name}_p99_ms"] = np.percentile(times_ms, (50, 99)).tolist()
    return servers, figures


@contextmanager
def our_server(model: Path, root: Path, file_name: str = "upload") -> Iterator[Server]:
    route = f"/v1/studies/{read_manifest(model).study.settings.name}/predictions"
    state = StateFolder(root)
    state.local_url_file.unlink(missing_ok=True)
    with _running("wardround_cli", "serve", "--model", model, "--state", root, "--port", 0) as process:
        _wait(process, state.local_url_file.exists)
        with httpx.Client(
            base_url=read_line(state.local_url_file),
            headers={"Authorization": f"Bearer {read_line(state.admin_token_file)}"},
            verify=ssl.create_default_context(cafile=state.ca_file),
            timeout=_START_S,
            trust_env=False,
        ) as client:
            _wait(process, lambda: client.get("/readyz").is_success)
            yield Server(process, lambda content: client.post(route, files={"file": (file_name, content)}))


@contextmanager
def _peer(name: str, models: Path) -> Iterator[Server]:
    port = free_port()
    with (
        _running("benchmarks.timing.peer_server", name, models, port) as process,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=_START_S, trust_env=False) as client,
    ):
        _wait(process, lambda: client.get("/docs").is_success)
        yield Server(process, lambda picture: client.post("/predictions", files={"file": picture}))


@contextmanager
def _running(module: str, *arguments: object) -> Iterator[subprocess.Popen]:
    command, quiet = [sys.executable, "-m", module, *map(str, arguments)], subprocess.DEVNULL
    # The peers serve from the processor, and so must we.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment, stdout=quiet, stderr=quiet
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _wait(process: subprocess.Popen, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if is_ready():
                return
        time.sleep(0.2)
    raise RuntimeError(f"This did not start: {' '.join(process.args)}")
