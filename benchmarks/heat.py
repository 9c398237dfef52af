"""How often the heat map's peak falls on the lesion, on new phantoms that the demo's model gets right."""

import argparse
import base64
import io
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from nibabel.nifti1 import Nifti1Image
from PIL import Image

from benchmarks.tables import table
from wardround.imaging.prepare import prepare_case
from wardround.model.predictor import Predictor
from wardround.protocol.results import PLANES
from wardround_cli.demo import phantoms
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation

CASES_PER_CLASS = 15
# The model has only seen lesions near the centre, where any map that favoured the centre would find them.
SHIFTS_MM = (0, 20)


def trials(predictor: Predictor, label: str, shift_mm: float, folder: Path, seed: int) -> Iterator[tuple[bool, float]]:
    """For each right answer: whether the peak is on the lesion, and the share of its view that the lesion fills."""
    study, random = predictor.manifest.study.settings, np.random.default_rng(seed)
    for number in range(CASES_PER_CLASS):
        scanner, parts = phantoms.SCANNERS[number % len(phantoms.SCANNERS)], []
        shift = shift_mm * np.linalg.qr(random.standard_normal((3, 1))).Q.reshape(3, 1, 1, 1) * random.choice([-1, 1])

        def lesion(points_mm, rng, parts=parts, shift=shift):
            parts += phantoms.LESIONS[label](points_mm - shift, rng)
            return parts

        Nifti1Image(phantoms.scan(scanner, lesion, random), scanner.affine).to_filename(scan := folder / "scan.nii")
        if (prediction := predictor.predict({"path": scan}, heat_map=True)).label != label:
            continue
        Nifti1Image(np.any([inside for inside, _ in parts], axis=0).astype(np.uint8), scanner.affine).to_filename(scan)
        hottest = prediction.heat_map[0]
        view = PLANES.index(hottest.plane) * study.slices_per_plane + hottest.slice - 1
        inside = prepare_case(study, {"path": scan}).pixels[0, view, 0] > 127
        opacity = np.asarray(Image.open(io.BytesIO(base64.b64decode(hottest.overlay_png))))[..., 3]
        yield bool(inside[tuple(np.argwhere(opacity == opacity.max()).mean(axis=0).round().astype(int))]), inside.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a model of the demo; default: teach one")
    parser.add_argument("--seed", type=int, default=1)
    options, rows = parser.parse_args(), []
    with TemporaryDirectory() as name:
        scratch = Path(name)
        if not options.model:
            phantoms.write_phantom_study(scratch / "data")
            *_, last = Simulation(read_data_folder(scratch / "data", None), scratch / "state").run()
        predictor = Predictor(options.model or last.folder)
        for shift_mm in SHIFTS_MM:
            found = [list(trials(predictor, label, shift_mm, scratch, options.seed)) for label in phantoms.LESIONS]
            everything = np.array([trial for each in found for trial in each])
            cells = (f"{sum(hit for hit, _ in each)} of {len(each)}" for each in found)
            rows.append([f"{shift_mm} mm", *cells, *(f"{share:.0%}" for share in everything.mean(axis=0))])
    print(table(["Lesion moved by", *phantoms.LESIONS, "All", "By chance"], rows))


if __name__ == "__main__":
    main()
