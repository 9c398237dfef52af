"""A folder with one subfolder per site, and the study that it is for."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Literal, Self

from wardround.cases.folder import Folder, visible
from wardround.cases.listing import is_described, open_listing
from wardround.cases.rows import Row
from wardround.errors import InputError
from wardround.imaging.formats import guess_kind
from wardround.protocol.base import as_name
from wardround.protocol.study import Study, read_study

STUDY_FILE = "study.toml"
_SAMPLED_CASES = 9


@dataclass(frozen=True)
class DataFolder:
    study: Study
    sites: dict[str, Path]  # in order of arrival
    defaults_note: str | None

    @property
    def labels_grow(self) -> bool:
        """Whether each site's labels are added as it arrives. If not, an unknown label is an error."""
        return not self.study.labels

    def with_seed(self, seed: int | None) -> Self:
        return self if seed is None else replace(self, study=self.study.model_copy(update={"seed": seed}))


def read_data_folder(folder: Path, study_file: Path | None) -> DataFolder:
    subfolders = [folder] if is_described(folder) else [path for path in visible(folder) if path.is_dir()]
    if not subfolders:
        remedy = "Give it one subfolder per site, each with a label sheet or one folder per class."
        raise InputError("no_sites", f"{folder} has no subfolders.", remedy)
    sites: dict[str, Path] = {}
    for path in subfolders:
        name = as_name(path, "site")
        names = chain([name], (f"{name}-{number}" for number in count(2)))
        sites[next(each for each in names if each not in sites)] = path.resolve()
    study_file = study_file or find_study_file(folder)
    if study_file:
        return DataFolder(read_study(study_file), sites, None)
    study, note = default_study(folder, subfolders[0])
    return DataFolder(study, sites, note)


def noise_key_of(study: Study) -> bytes:
    """Where one person holds all the data, a run can be repeated. The noise also depends on the cases themselves."""
    return hashlib.sha256(f"noise {study.seed}".encode()).digest()


def find_study_file(*folders: Path) -> Path | None:
    paths = (folder / STUDY_FILE for folder in folders)
    return next((path for path in paths if path.exists()), None)


def default_study(folder: Path, domain: Path) -> tuple[Study, str]:
    """A study named after `folder` for the files in `domain`, and a note of what was assumed."""
    study = Study(name=as_name(folder, "study"), kind=_kind(domain))
    views = ", seen whole" if study.whole else ""
    return study, (
        f"There is no {STUDY_FILE}, so the kind comes from the files, and the rest are defaults: "
        f"one {study.kind} per case, {study.size_px} px{views}, no mask, no mirroring."
    )


def _kind(domain: Path) -> Literal["image", "volume"]:
    # Listed as volumes, a class folder's subfolders stay whole, and so a series shows as one.
    listing = open_listing(domain, Study(name="probe", kind="volume"))
    kinds: Counter[Literal["image", "volume"]] = Counter()
    for row in islice((row for row in listing.rows() if isinstance(row, Row)), 1000):
        try:
            kinds[guess_kind(_source(listing.folder, row))] += 1
        except InputError:
            continue  # The survey reports it.
        if kinds.total() == _SAMPLED_CASES:
            break
    return kinds.most_common(1)[0][0] if kinds else "image"


def _source(folder: Folder, row: Row) -> Path:
    if row.record is None:
        return folder.root / folder.find(row.paths[0])
    holding = (directory for directory, files in folder.walk() if any(folder.is_image(file) for file in files))
    return folder.root / next(holding, "")
