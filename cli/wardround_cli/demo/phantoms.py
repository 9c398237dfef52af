"""Synthetic head MRI for the demo: three sites whose scanners differ and whose classes grow."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image
from pydicom import uid
from pydicom.dataset import Dataset

# At each site, for the gate and as many for the results.
HELD_OUT_CASES = 12
HEAD_RADII_MM = np.array([68.0, 82.0, 66.0])
EXTENT_MM = np.array([160.0, 180.0, 156.0])

STUDY_FILE = """\
# Synthetic MRI phantoms. They show how wardround runs, and say nothing of accuracy on patients.
name = "phantoms"
kind = "volume"
modality = "MR"
may_mirror = true

# Fewer pictures than the default of 12 and 4, so that the demo is quick.
[whole]
slab_pictures = 3
close_ups = 2
"""

_DIRECTIONS = {
    "R": (1, 0, 0),
    "L": (-1, 0, 0),
    "A": (0, 1, 0),
    "P": (0, -1, 0),
    "S": (0, 0, 1),
    "I": (0, 0, -1),
}
_FLUID, _BRIGHT = 0.05, 1.0
_OFF_CENTRE_MM = (20, 32)

# Coordinates [3, i, j, k] in millimetres from the lesion's centre, to the parts of it and their signal.
Lesion = Callable[[np.ndarray, np.random.Generator], list[tuple[np.ndarray, float]]]


@dataclass(frozen=True)
class Scanner:
    site: str
    classes: int
    taught_per_class: int
    orientation: str
    spacing_mm: tuple[float, float, float]
    full_scale: float
    gamma: float
    noise: float
    bias: float
    writes_dicom: bool = False

    @property
    def axes(self) -> np.ndarray:
        """One voxel's step along each stored axis, as columns in RAS millimetres."""
        return np.array([_DIRECTIONS[letter] for letter in self.orientation]).T * self.spacing_mm

    @property
    def shape(self) -> np.ndarray:
        return np.rint(np.abs(np.linalg.solve(self.axes, EXTENT_MM))).astype(int)

    @property
    def affine(self) -> np.ndarray:
        return np.vstack([np.column_stack([self.axes, -self.axes @ (self.shape - 1) / 2]), [0, 0, 0, 1]])

    @cached_property
    def points_mm(self) -> np.ndarray:
        """[3, i, j, k]: where each voxel is."""
        indices = np.indices(tuple(self.shape)) - (self.shape[:, None, None, None] - 1) / 2
        return np.tensordot(self.axes, indices, 1).astype(np.float32)


SCANNERS = (
    Scanner("1-north", 2, 12, "LPS", (2.0, 2.0, 3.5), 900, gamma=1.0, noise=0.02, bias=0.1, writes_dicom=True),
    Scanner("2-east", 3, 8, "RAS", (3.0, 3.0, 3.0), 3000, gamma=0.8, noise=0.035, bias=0.2),
    Scanner("3-south", 4, 7, "PIR", (2.5, 2.5, 4.0), 400, gamma=1.2, noise=0.025, bias=0.3),
)


def write_phantom_study(folder: Path, seed: int = 0) -> None:
    """Write `study.toml` and one folder a site, each with its scans and `labels.csv`."""
    for index, scanner in enumerate(SCANNERS):
        _write_site(folder / scanner.site, scanner, np.random.default_rng([seed, index]))
    (folder / "study.toml").write_text(STUDY_FILE, encoding="utf-8")


def _write_site(folder: Path, scanner: Scanner, rng: np.random.Generator) -> None:
    (folder / "scans").mkdir(parents=True, exist_ok=True)
    splits = (
        ["train"] * scanner.classes * scanner.taught_per_class + ["val"] * HELD_OUT_CASES + ["test"] * HELD_OUT_CASES
    )
    rows = [("path", "label", "patient", "split")]
    for number, (split, label) in enumerate(zip(splits, cycle(list(LESIONS)[: scanner.classes])), start=1):
        patient = f"phantom-{scanner.site}-{number:02}"
        voxels = scan(scanner, LESIONS[label], rng)
        path = f"scans/{patient}" if scanner.writes_dicom else f"scans/{patient}.nii.gz"
        if scanner.writes_dicom:
            write_series(folder / path, voxels, scanner, patient)
        else:
            Nifti1Image(voxels, scanner.affine).to_filename(folder / path)
        rows.append((path, label, patient, split))
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as sheet:
        csv.writer(sheet).writerows(rows)


def scan(scanner: Scanner, lesion: Lesion, rng: np.random.Generator) -> np.ndarray:
    """int16 [i, j, k], in the scanner's own order of axes."""
    return _acquire(_head(scanner.points_mm, lesion, rng), scanner.points_mm, scanner, rng)


def _radius(points_mm: np.ndarray, radii_mm: np.ndarray, centre_mm: np.ndarray | float = 0.0) -> np.ndarray:
    """[i, j, k]: 1 on the surface of the ellipsoid, and 0 at its centre."""
    centre, radii = (np.broadcast_to(each, 3).tolist() for each in (centre_mm, radii_mm))
    return np.sqrt(sum(((points_mm[axis] - centre[axis]) / radii[axis]) ** 2 for axis in range(3)))


def _solid(points_mm: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    return [(_radius(points_mm, rng.uniform(11, 14, 3)) < 1, _BRIGHT)]


def _cyst(points_mm: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    return [(_radius(points_mm, rng.uniform(11, 14, 3)) < 1, _FLUID)]


def _ring(points_mm: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    radius = _radius(points_mm, rng.uniform(13, 16, 3))
    return [(radius < 1, _BRIGHT), (radius < 0.6, 0.2)]


def _spots(points_mm: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    """A cluster: one at each corner of an octahedron that is turned at random."""
    corners_mm = 16 * np.linalg.qr(rng.standard_normal((3, 3))).Q
    centres_mm = [*corners_mm, *-corners_mm]
    return [(_radius(points_mm, rng.uniform(5, 6.5, 3), centre_mm) < 1, _BRIGHT) for centre_mm in centres_mm]


LESIONS: dict[str, Lesion] = {"solid mass": _solid, "cyst": _cyst, "ring lesion": _ring, "many spots": _spots}


def _head(points_mm: np.ndarray, lesion: Lesion, rng: np.random.Generator) -> np.ndarray:
    """The true signal [i, j, k], from 0 to 1."""
    depth = _radius(points_mm, HEAD_RADII_MM * rng.uniform(0.93, 1.05, 3), rng.uniform(-3, 3, 3))
    x, y, z = (np.sin(along_mm / 4 + rng.uniform(0, 2 * np.pi)) for along_mm in points_mm)
    white_matter = depth + 0.04 * (x * y + y * z + z * x) < 0.72
    layers = [(depth < 1, 0.85), (depth < 0.94, 0.1), (depth < 0.87, 0.36), (white_matter, 0.48)]
    ventricles = [(_radius(points_mm, np.array([5, 24, 9]), np.array([side, 0, 6])) < 1, 0.2) for side in (-9, 9)]
    offset_mm = rng.standard_normal((3, 1, 1, 1), np.float32)
    offset_mm *= rng.uniform(*_OFF_CENTRE_MM) / np.linalg.norm(offset_mm)
    signal = np.zeros(depth.shape, np.float32)
    for inside, level in (*layers, *ventricles, *lesion(points_mm - offset_mm, rng)):
        signal[inside] = level
    return signal


def _acquire(signal: np.ndarray, points_mm: np.ndarray, scanner: Scanner, rng: np.random.Generator) -> np.ndarray:
    """What this scanner records: its contrast, a bias field, and the Rician noise of a magnitude image."""
    slope_per_mm = (scanner.bias * rng.uniform(-1, 1, 3) / EXTENT_MM).astype(np.float32)
    seen = signal**scanner.gamma * (1 + np.tensordot(slope_per_mm, points_mm, 1))
    real, imaginary = scanner.noise * rng.standard_normal((2, *signal.shape), np.float32)
    return (scanner.full_scale * np.hypot(seen + real, imaginary)).astype(np.int16)


def write_series(folder: Path, voxels: np.ndarray, scanner: Scanner, patient: str) -> None:
    folder.mkdir(exist_ok=True)
    in_lps = (np.diag([-1, -1, 1, 1]) @ scanner.affine)[:3]
    image = Dataset()
    image.SOPClassUID, image.Modality = uid.MRImageStorage, "MR"
    image.PatientID = image.PatientName = patient
    image.StudyInstanceUID = uid.generate_uid(entropy_srcs=[patient, "study"])
    image.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[patient, "series"])
    image.SeriesDescription = "Synthetic phantom"
    image.PixelSpacing = [scanner.spacing_mm[1], scanner.spacing_mm[0]]
    image.ImageOrientationPatient = (in_lps[:, :2] / scanner.spacing_mm[:2]).T.ravel().tolist()
    for k in range(voxels.shape[2]):
        image.set_pixel_data(voxels[:, :, k].T, "MONOCHROME2", 16, generate_instance_uid=False)
        image.SOPInstanceUID = uid.generate_uid(entropy_srcs=[patient, str(k)])
        image.InstanceNumber = k + 1
        image.ImagePositionPatient = (in_lps @ (0, 0, k, 1)).round(3).tolist()
        image.save_as(folder / f"{k + 1:03}.dcm", enforce_file_format=True)
