"""The cases to predict: those that a sheet lists, that a command's arguments name, or that a folder holds."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from natsort import natsorted

from wardround.cases.dicom_index import DicomFile, dicom_cases, read_dicom_file
from wardround.cases.folder import Folder, stem
from wardround.cases.listing import open_sheet
from wardround.cases.rows import Row
from wardround.cases.sources import CaseFiles, Selection, Source, remote
from wardround.errors import ImageError, InputError
from wardround.imaging.entries import file_entry, reading, source_name
from wardround.imaging.formats import PICTURE_FORMATS, looks_like_image, sniff
from wardround.imaging.series_rules import NO_PICKS, Picks, SeriesRule, with_picks
from wardround.protocol.study import Study

HEAT_MAP_SUFFIX = ".heat-map.png"
# Named like an image, so the user expects a row for it, though wardround cannot read it.
_OTHER_IMAGE = re.compile(r"\.(heic|heif|avif|gif|jp2|jxl|mgz|img)$", re.IGNORECASE)
_MAX_NAMED = 3
_PARTIAL = SeriesRule(partial=True)


@dataclass
class Found:
    """Cases, in order, and a note on each thing that was passed over."""

    cases: list[CaseFiles] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _Contents:
    dicom: list[DicomFile] = field(default_factory=list)
    photographs: list[Path] = field(default_factory=list)
    volumes_and_zips: list[Path] = field(default_factory=list)
    broken: list[Path] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)


def cases_from_sheet(study: Study, sheet: Path, picks: Picks = NO_PICKS) -> Found:
    """A bad row is a case with a refusal."""
    listing, found = open_sheet(sheet, study), Found()
    with_picks({}, study.inputs, picks)  # A wrong pick is the fault of no row.
    for row in listing.typed_rows():
        if isinstance(row, Row):
            try:
                case = listing.case(row)
                found.cases.append(replace(case, rules=with_picks(case.rules, study.inputs, picks)))
            except InputError as error:
                found.cases.append(CaseFiles(f"{sheet}, row {row.number}", refusal=error))
        elif row.left_out:
            refusal = InputError(row.kind, row.cause, row.remedy)
            found.cases.append(CaseFiles(f"{sheet}, row {row.row}", refusal=refusal))
        else:
            found.notes.append(f"{sheet}, row {row.row}: {row.cause}")
    if not found.cases:
        raise InputError("sheet_empty", f"{sheet} lists no case.", "Give it one row per case, under its header.")
    return found


def cases_from_arguments(study: Study, arguments: Sequence[str], masks: Sequence[Path], picks: Picks) -> Found:
    """The first path of each input makes the first case, and so on. A folder may hold many cases of one input."""
    given: dict[str, list[Source]] = {name: [] for name in study.inputs}
    for argument in arguments:
        name, text = _input_and_path(study, argument)
        given[name].append(remote(text) or Path(os.path.expanduser(text)))  # noqa: PTH111 (pathlib refuses ~x.png)
    count = max(map(len, given.values()))
    short = [name for name, sources in given.items() if len(sources) < count]
    if short:
        raise InputError("input_missing", f"A case lacks the input {short[0]}.", _how_to_name(study))
    if masks and not study.mask:
        raise InputError("mask_unused", f"The study {study.name} takes no mask.", "Leave --mask out.")
    if study.mask and len(masks) != count:
        cause = f"The study {study.name} needs one mask for each case, and got {len(masks)} for {count}."
        remedy = "Give --mask once for each case, in the same order, or list the cases in a --sheet."
        raise InputError("mask_missing", cause, remedy)
    found, rules = Found(), with_picks({}, study.inputs, picks)
    for index, sources in enumerate(zip(*given.values(), strict=True)):
        first = sources[0]
        # pathlib's is_dir raises on a closed parent.
        if len(sources) == 1 and not study.mask and isinstance(first, Path) and os.path.isdir(first):  # noqa: PTH112
            inside = cases_in_folder(study, first, picks)
            found.cases += inside.cases
            found.notes += inside.notes
        else:
            named = dict(zip(given, sources, strict=True))
            mask = masks[index] if masks else None
            found.cases.append(CaseFiles(" + ".join(map(str, sources)), named, mask, rules))
    return found


def _input_and_path(study: Study, argument: str) -> tuple[str, str]:
    name, _, path = argument.partition("=")
    if path and name.lower() in study.inputs:
        return name.lower(), path
    if len(study.inputs) > 1:
        # Swapped inputs would give a wrong answer and no error, so their order is never guessed.
        raise InputError("input_unknown", f"{argument} does not say which input it is.", _how_to_name(study))
    return study.inputs[0], argument


def _how_to_name(study: Study) -> str:
    return f"Give each case as {' '.join(f'{name}=PATH' for name in study.inputs)}, or list the cases in a --sheet."


def cases_in_folder(study: Study, folder: Path, picks: Picks = NO_PICKS) -> Found:
    """A folder with one DICOM series is one case, whatever previews and strays an export has put beside it."""
    if len(study.inputs) > 1 or study.mask:
        cause = f"A case of the study {study.name} has several files, which a folder does not pair up."
        raise InputError("input_missing", cause, "List the cases in a sheet.")
    rules = with_picks({}, study.inputs, picks)
    contents, name = _survey(folder), study.inputs[0]
    series = dicom_cases(contents.dicom, study.kind, name in rules and rules[name] != _PARTIAL)
    others = [*contents.volumes_and_zips, *(contents.photographs if study.kind == "image" else ())]
    stacks = _with_lost_slices([files for files in series if len(files) > 1], [*contents.broken, *contents.strays])
    claimed = {file for stack in stacks for file in stack.files}
    broken = [file for file in contents.broken if file not in claimed]
    files = [*(files[0] for files in series if len(files) == 1), *contents.volumes_and_zips, *contents.photographs]
    if (len(series) == 1 and not (others or broken or contents.closed)) or not (series or files or broken):
        return Found([CaseFiles(str(folder), {name: folder}, rules=rules)])
    files += broken
    unused = {file.path for file in contents.dicom}.difference(*series)
    left_out = natsorted({*contents.strays, *unused} - claimed, key=str)
    cases = [CaseFiles(str(file), {name: file}, rules=rules) for file in files]
    cases += [CaseFiles(title, {name: stack}, rules=rules) for title, stack in _titled(stacks)]
    cases += [_closed(folder / directory) for directory in contents.closed]
    return Found(natsorted(cases, key=lambda case: case.name), [_left_out(folder, left_out)] if left_out else [])


def _survey(root: Path) -> _Contents:
    contents = _Contents()
    for _, files in Folder(root, confined=False).walk(closed=contents.closed):
        for file in natsorted(file for file in files if not file.endswith(HEAT_MAP_SUFFIX)):
            try:
                _sort_into(contents, root / file)
            except ImageError:
                contents.broken.append(root / file)
    return contents


def _closed(folder: Path) -> CaseFiles:
    error = InputError("image_missing", f"Cannot open the folder {folder}.", "Let this user read it.")
    return CaseFiles(str(folder), refusal=error)


def _sort_into(contents: _Contents, path: Path) -> None:
    name = source_name(path)
    with reading(name):
        entry = file_entry(path)
    format_ = sniff(entry)
    if name.lower().endswith(".seg.nrrd"):
        contents.strays.append(path)
    elif format_ == "dicom":
        contents.dicom.append(read_dicom_file(path, entry))
    elif format_ in PICTURE_FORMATS:
        contents.photographs.append(path)
    elif format_ or looks_like_image(path):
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


def _left_out(folder: Path, files: list[Path]) -> str:
    some = ", ".join(str(file.relative_to(folder)) for file in files[:_MAX_NAMED])
    more = ", ..." * (len(files) > _MAX_NAMED)
    return f"{folder}: left out {len(files)} stray file(s), reports, localisers or screenshots: {some}{more}"
