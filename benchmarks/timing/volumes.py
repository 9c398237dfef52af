"""A 256 x 256 x 160 scan: to a tensor beside MONAI's stock transforms, and to an answer beside ONNX Runtime."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image

from benchmarks.timing.bench import TRUSTING, Bench, Figures, in_turn, with_ratios
from benchmarks.timing.peer_models import peer_models
from benchmarks.timing.peers import PEERS
from benchmarks.timing.serving import our_server
from wardround.cases.listing import open_listing
from wardround.imaging.prepare import prepare_case
from wardround.protocol.labels import NewLabel, numbered
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround_cli.demo import phantoms
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation
from wardround_client.dataset.domain import Domain
from wardround_client.dataset.loader import Loader

_STUDY = Study(name="volumes", kind="volume", modality="MR")
_SPACING_MM = tuple((phantoms.EXTENT_MM / (256, 256, 160)).round(4).tolist())
_SCANNER = phantoms.Scanner("large", 1, 1, "LPS", _SPACING_MM, 900, gamma=1.0, noise=0.02, bias=0.1)


def volume(bench: Bench) -> Figures:
    """The ratio is the worse of the two formats, with no cache of ours. Both sides find the files in memory."""
    from monai import transforms

    stock = transforms.Compose(
        [
            transforms.LoadImage(ensure_channel_first=True),
            transforms.Orientation("RAS", labels=None),
            transforms.Spacing(1.0),
            transforms.Resize((_STUDY.size_px,) * 3),
        ]
    )
    figures = {}
    for name, path in write_scan(bench.scratch / "volumes").items():
        (path.parent / "labels.csv").write_text(f"path,label,patient\n{path.name},a,1\n")
        works = {
            "cold": functools.partial(prepare_case, _STUDY, {"path": path}),
            "cached": functools.partial(_through_cache, path.parent, bench.scratch / "volume-cache"),
            "monai": functools.partial(stock, path),
        }
        times = in_turn(works, turns=5)
        figures |= {f"{name}_{kind}_ratio": times["monai"] / times[kind] for kind in ("cold", "cached")}
        figures |= {f"{name}_{kind}_ms": 1e3 * each for kind, each in times.items()}
    worst = {kind: min(figures[f"{name}_{kind}_ratio"] for name in ("dicom", "nifti")) for kind in ("cold", "cached")}
    return {"ratio": worst["cold"], "cached_ratio": worst["cached"], **figures}


def volume_through_http(bench: Bench) -> Figures:
    """Ours is a whole request with a `.nii.gz`. The peers have no HTTP, and get the prepared pictures for nothing."""
    scan = write_scan(bench.scratch / "volume-http")["nifti"]
    model = _volume_model(bench.scratch / "volume-study")
    names = [name for name in bench.peers if name.startswith("onnxruntime")]
    models = peer_models(bench, model, names)
    pixels = prepare_case(_STUDY, {"path": scan}).pixels[None]
    works = {name: functools.partial(PEERS[name].open(models), pixels) for name in names}
    with our_server(model, bench.scratch / "volume-serve", scan.name) as server:
        content = scan.read_bytes()
        times = in_turn({"ours": lambda: server.post(content).raise_for_status(), **works}, turns=5)
    figures = {f"{name}_ms": 1e3 * each for name, each in times.items()}
    return with_ratios({name: times[name] / times["ours"] for name in names}, {**figures, "pictures": _STUDY.views})


def _volume_model(folder: Path) -> Path:
    """From a few small phantoms, since only its time matters."""
    site, rows, random = folder / "site", ["path,label,patient,split"], np.random.default_rng(0)
    site.mkdir(parents=True)
    scanner = replace(_SCANNER, spacing_mm=(3.0, 3.0, 3.0))
    for number, label in enumerate(["solid mass", "cyst"] * 3):
        voxels = phantoms.scan(scanner, phantoms.LESIONS[label], random)
        Nifti1Image(voxels, scanner.affine).to_filename(site / f"{number}.nii")
        rows.append(f"{number}.nii,{label},{number},train")
    (site / "labels.csv").write_text("\n".join(rows))
    study = _STUDY.model_copy(update={"recipe": Recipe(epochs=0)})
    return next(Simulation(DataFolder(study, {"site": site}, None), folder / "state", TRUSTING).run()).folder


def write_scan(folder: Path) -> dict[str, Path]:
    paths = {"dicom": folder / "dicom" / "series", "nifti": folder / "nifti" / "scan.nii.gz"}
    for path in paths.values():
        path.parent.mkdir(parents=True)
    voxels = phantoms.scan(_SCANNER, phantoms.LESIONS["solid mass"], np.random.default_rng(0))
    phantoms.write_series(paths["dicom"], voxels, _SCANNER, "phantom")
    Nifti1Image(voxels, _SCANNER.affine).to_filename(paths["nifti"])
    return paths


def _through_cache(folder: Path, cache: Path) -> np.ndarray:
    """With all that a round does first: reading the sheet, and checking that no file has changed."""
    listing = open_listing(folder, _STUDY)
    return Domain(listing, Loader(listing, _STUDY, cache), numbered([NewLabel(name="a")]), lambda _: None, 0).pixels(
        [0]
    )
