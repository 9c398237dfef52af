"""The cases in a folder: each image, volume and zip, and each DICOM series however its files are spread."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from wardround.errors import ImageError, InputError
from wardround.imaging.entries import Entry, reading, source_name
from wardround.imaging.formats import looks_like_image, sniff
from wardround.protocol.study import Study
from wardround_cli.prediction.outputs import HEAT_MAP_SUFFIX
from wardround_cli.prediction.series import DicomFile, dicom_cases, read_dicom_file
from wardround_cli.prediction.sources import Case, Selection
from wardround_cli.terminal import note
from wardround_client.dataset.folder import is_clutter, stem

# Named like an image, so the user expects a row for it, though wardround cannot read it.
_OTHER_IMAGE = re.compile(r"\.(heic|heif|webp|avif|gif|jp2|nrrd|mha|mhd|mgz|img)$", re.IGNORECASE)
_MAX_NAMED = 3


@dataclass
class _Contents:
    dicom: list[DicomFile] = field(default_factory=list)
    photographs: list[Path] = field(default_factory=list)
    volumes_and_zips: list[Path] = field(default_factory=list)
    broken: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    closed: list[Case] = field(default_factory=list)


def cases_in_folder(study: Study, folder: Path) -> list[Case]:
    """A folder with one DICOM series is one case, whatever previews and strays an export has put beside it."""
    contents, name = _survey(folder), study.inputs[0]
    series = dicom_cases(contents.dicom, study.kind)
    others = [*contents.volumes_and_zips, *(contents.photographs if study.kind == "image" else ())]
    stacks = _with_lost_slices([files for files in series if len(files) > 1], [*contents.broken, *contents.strays])
    claimed = {file for stack in stacks for file in stack.files}
    broken = [file for file in contents.broken if file not in claimed]
    files = [*(files[0] for files in series if len(files) == 1), *contents.volumes_and_zips, *contents.photographs]
    if (len(series) == 1 and not (others or broken or contents.closed)) or not (series or files or broken):
        return [Case(str(folder), {name: folder})]
    files += broken
    unused = {file.path for file in contents.dicom}.difference(*series)
    _say_left_out(folder, natsorted({*contents.strays, *unused} - claimed, key=str))
    cases = [Case(str(file), {name: file}) for file in files]
    cases += [Case(title, {name: stack}) for title, stack in _titled(stacks)]
    return natsorted([*cases, *contents.closed], key=lambda case: case.name)


def _survey(folder: Path) -> _Contents:
    contents = _Contents()
    for path in _files(folder, contents.closed):
        try:
            _sort_into(contents, path)
        except ImageError:
            contents.broken.append(path)
    return contents


def _files(folder: Path, closed: list[Case]) -> Iterator[Path]:
    """It follows links, and enters no folder twice."""

    def refuse(error: OSError) -> None:
        cause = f"Cannot open the folder {error.filename}: {error.strerror}."
        closed.append(Case(error.filename, refusal=InputError("image_missing", cause, "Let this user read it.")))

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_clutter(name))
        for name in natsorted(files) if is_new else ():
            if not is_clutter(name) and not name.endswith(HEAT_MAP_SUFFIX):
                yield Path(parent, name)


def _sort_into(contents: _Contents, path: Path) -> None:
    with reading(name := source_name(path)):
        entry = Entry(name, path.stat().st_size, lambda: path.open("rb"))
    # Opening a pipe or a device could wait for ever.
    if not path.is_file():
        contents.strays.append(path)
    elif (format_ := sniff(entry)) == "dicom":
        contents.dicom.append(read_dicom_file(path, entry))
    elif format_ == "photograph":
        contents.photographs.append(path)
    elif format_ == "nifti" or looks_like_image(path):
        contents.volumes_and_zips.append(path)
    elif stem(name) != name or _OTHER_IMAGE.search(name):
        contents.broken.append(path)
    else:
        contents.strays.append(path)


def _with_lost_slices(stacks: list[list[Path]], unread: list[Path]) -> list[Selection]:
    """Each stack with those unread files that may have been its slices, for the reader to judge.

    Without them a series whose last slice is damaged would be read as a shorter one.
    """
    by_place = defaultdict(list)
    for file in unread:
        by_place[_place(file)].append(file)
    return [
        Selection((*files, *(lost for place in dict.fromkeys(map(_place, files)) for lost in by_place[place])))
        for files in stacks
    ]


def _place(file: Path) -> tuple[Path, str]:
    """Its folder, and its suffix unless that is the end of a UID."""
    return file.parent, file.suffix.lower().rstrip("0123456789.")


def _titled(stacks: list[Selection]) -> Iterator[tuple[str, Selection]]:
    """By its folder, unless that holds another series too."""
    folders = [stack.folder for stack in stacks]
    below = Counter(each for folder in folders for each in (folder, *folder.parents))
    for folder, stack in zip(folders, stacks, strict=True):
        yield str(folder) if below[folder] == 1 else f"{stack.files[0]} and {len(stack.files) - 1} more", stack


def _say_left_out(folder: Path, files: list[Path]) -> None:
    if files:
        some = ", ".join(str(file.relative_to(folder)) for file in files[:_MAX_NAMED])
        more = ", ..." * (len(files) > _MAX_NAMED)
        note(f"{folder}: left out {len(files)} stray file(s), reports, localisers or screenshots: {some}{more}")
