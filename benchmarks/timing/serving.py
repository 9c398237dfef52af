"""Predictions: through HTTP beside the peers, and after 20 sites beside after one."""

import functools
import itertools
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import psutil
import torch

from benchmarks.timing.bench import TRUSTING, Bench, Figures, in_turn, seconds
from benchmarks.timing.peer_server import ENGINES
from benchmarks.tiny import write_pictures
from wardround.files import read_line
from wardround.model.predictor import Predictor
from wardround.model.vit import int8
from wardround.processes import LOOPBACK, free_port
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation
from wardround_server.rounds.run import run_round
from wardround_server.state import StateFolder

CLIENTS = 16
SITES = 20
_PEER = "transformers"
_TURNS = 3
_REQUESTS_A_TURN = {1: 15, CLIENTS: 80}
_START_S = 300
# The matrix products of ViT-B/16 at 224 px, counting a multiplication and an addition as two.
_GIGA_OPERATIONS = 35.1


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    post: Callable[[bytes], httpx.Response]

    def load(self, pictures: Sequence[bytes], clients: int) -> tuple[float, list[float], int]:
        """The seconds in all and of each request, and the errors. Each client asks again once it is answered."""
        responses: list[httpx.Response] = []
        with ThreadPoolExecutor(clients) as pool:
            total_s = seconds(lambda: responses.extend(pool.map(self.post, pictures)))
        return total_s, [each.elapsed.total_seconds() for each in responses], sum(each.is_error for each in responses)


def latency(bench: Bench) -> Figures:
    figures = _compare(bench, clients=1)
    return _ratios(figures, lambda name: figures[f"{name}_median_ms"] / figures["ours_median_ms"])


def throughput(bench: Bench) -> Figures:
    figures = _compare(bench, CLIENTS)
    figures["p99_over_median"] = figures["ours_p99_ms"] / figures["ours_median_ms"]
    if not torch.cuda.is_available():
        figures["peak_giga_operations_per_s"] = peak = _peak()
        figures["share_of_peak"] = figures["ours_per_s"] * _GIGA_OPERATIONS / peak
    return _ratios(figures, lambda name: figures["ours_per_s"] / figures[f"{name}_per_s"])


def sites(bench: Bench) -> Figures:
    """The ratio is the time after one site over the time after 20, so 1 means that sites cost nothing."""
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
    return {"ratio": times[1] / times[SITES], "one_site_ms": 1e3 * times[1], "twenty_sites_ms": 1e3 * times[SITES]}


def _ratios(figures: Figures, against: Callable[[str], float]) -> Figures:
    further = {f"{name}_ratio": against(name) for name in ENGINES if name != _PEER and f"{name}_per_s" in figures}
    return {"ratio": against(_PEER), **further, **figures}


def _compare(bench: Bench, clients: int) -> Figures:
    simulation = bench.simulation(bench.sites_by_size[0], "frozen", epochs=0)
    (version,), folder = simulation.run(), bench.data.sites[bench.sites_by_size[0]]
    cases = sorted(simulation.arrivals[0].domain.cases, key=lambda case: case.split != "test")
    pictures, count = itertools.cycle((folder / case.path).read_bytes() for case in cases), _REQUESTS_A_TURN[clients]
    with ExitStack() as stack:
        servers = {"ours": stack.enter_context(_ours(version.folder, bench.data.study.name, bench.scratch / "serve"))}
        servers |= {name: stack.enter_context(_peer(name)) for name in ENGINES if find_spec(name)}
        turns = {name: [] for name in servers}
        for _ in range(_TURNS):
            batch = list(itertools.islice(pictures, count))
            for name, server in servers.items():
                server.load(batch[: max(2, clients // 4)], clients)
                turns[name].append(server.load(batch, clients))
        figures = {"ours_memory_gb": psutil.Process(servers["ours"].process.pid).memory_info().rss / 1e9}
    for name, results in turns.items():
        totals_s, times, errors = zip(*results, strict=True)
        figures[f"{name}_per_s"], figures[f"{name}_errors"] = _TURNS * count / sum(totals_s), sum(errors)
        figures[f"{name}_median_ms"], figures[f"{name}_p99_ms"] = (1e3 * np.percentile(times, (50, 99))).tolist()
    return figures


@contextmanager
def _ours(model: Path, study: str, root: Path) -> Iterator[Server]:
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
            yield Server(
                process, lambda picture: client.post(f"/v1/studies/{study}/predictions", files={"file": picture})
            )


@contextmanager
def _peer(engine: str) -> Iterator[Server]:
    port = free_port()
    with (
        _running("benchmarks.timing.peer_server", engine, port) as process,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=_START_S, trust_env=False) as client,
    ):
        _wait(process, lambda: client.get("/docs").is_success)
        yield Server(process, lambda picture: client.post("/predictions", files={"file": picture}))


@contextmanager
def _running(module: str, *arguments: object) -> Iterator[subprocess.Popen]:
    command, quiet = [sys.executable, "-m", module, *map(str, arguments)], subprocess.DEVNULL
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=quiet, stderr=quiet) as process:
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


def _peak() -> float:
    """The fastest that this machine multiplies large matrices, in the integers that we use where it has them."""
    side = 2048
    left, right = torch.rand(2, side, side)
    works = {"floats": lambda: left @ right}
    if int8.is_supported():
        works["integers"] = functools.partial(int8.Product(right), left)
    return 2 * side**3 / 1e9 / min(in_turn(works, turns=10).values())
