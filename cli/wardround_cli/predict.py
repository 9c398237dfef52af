"""`wardround predict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError, WardroundError
from wardround_cli.connection import CaFile, Token, Url, connect, route
from wardround_cli.terminal import AsJson, note, print_json, say

if TYPE_CHECKING:
    from wardround.protocol.study import Study
    from wardround_cli.api import Api

_CLASSES_SHOWN = 3


@dataclass(frozen=True)
class _Case:
    name: str
    sources: dict[str, Path]
    mask: Path | None


_Classify = Callable[[_Case], dict[str, Any]]


def predict(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Images, volumes, or a folder or zip for each DICOM series. Named inputs: INPUT=PATH.",
        ),
    ],
    study: Annotated[str | None, typer.Option(help="Needed when the coordinator has several.")] = None,
    mask: Annotated[list[Path] | None, typer.Option(help="One for each case, in the same order.")] = None,
    model: Annotated[Path | None, typer.Option(help="Predict offline, with this downloaded version.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Classify cases. Only pixels and geometry are uploaded: no file name and no identifying header."""
    with _offline(model, study) if model else _online(study, url, token, ca_file) as (settings, classify):
        cases = _cases(settings, paths, mask or [])
        results, status = [], 0
        for case in cases:
            try:
                result = {"path": case.name, **classify(case)}
            except WardroundError as error:
                result = {"path": case.name, "error": vars(error)}
                status = max(status, 2 if isinstance(error, InputError) else 1)
            results.append(result)
            if not as_json:
                _print(result)
    if as_json:
        print_json(results)
    raise typer.Exit(status)


@contextmanager
def _offline(folder: Path, name: str | None) -> Iterator[tuple["Study", _Classify]]:
    from wardround.model.predictor import Predictor

    predictor = Predictor(folder)
    study = predictor.manifest.study.settings
    if name not in (None, study.name):
        cause = f"{folder} holds a model of the study {study.name}, not of {name}."
        raise InputError("study_not_found", cause, "Name that study's folder with --model.")
    yield study, lambda case: predictor.predict(case.sources, case.mask).model_dump(mode="json")


@contextmanager
def _online(
    name: str | None, url: str | None, token: str | None, ca_file: Path | None
) -> Iterator[tuple["Study", _Classify]]:
    from pydantic import ValidationError

    from wardround.protocol.study import Study

    with connect(url, token, ca_file) as api:
        found = api.get(route("studies", name)) if name else _only_study(api)
        try:
            study = Study.model_validate(found["settings"])
        except ValidationError:
            cause = f"The study {found['name']} has settings that this release does not know."
            raise WardroundError("protocol_mismatch", cause, "Install the coordinator's release.") from None
        yield study, partial(_upload, api, study)


def _only_study(api: "Api") -> dict[str, Any]:
    studies = api.get(route("studies"))
    if not studies:
        raise InputError("study_not_found", "The coordinator has no study yet.", "Ask it to create one.")
    if len(studies) > 1:
        cause = f"The coordinator has several studies: {', '.join(study['name'] for study in studies)}."
        raise InputError("study_ambiguous", cause, "Name one with --study.")
    return studies[0]


def _upload(api: "Api", study: "Study", case: _Case) -> dict[str, Any]:
    from wardround.imaging.upload import for_upload

    upload = for_upload(study, case.sources, case.mask)
    answer = api.request("POST", route("studies", study.name, "predictions"), files=upload.files)
    return {**answer, "notes": [*upload.notes, *answer["notes"]]}


def _cases(study: "Study", arguments: list[str], masks: list[Path]) -> list[_Case]:
    """The first path of each input makes the first case, and so on."""
    given: dict[str, list[Path]] = {name: [] for name in study.inputs}
    for argument in arguments:
        name, path = _input_and_path(study, argument)
        given[name].append(path)
    count = max(map(len, given.values()))
    if short := [name for name, paths in given.items() if len(paths) < count]:
        raise InputError("input_missing", f"A case lacks the input {short[0]}.", _how_to_name(study))
    if masks and not study.mask:
        raise InputError("mask_unused", f"The study {study.name} takes no mask.", "Leave --mask out.")
    if study.mask and len(masks) != count:
        cause = f"The study {study.name} needs one mask for each case, and got {len(masks)} for {count}."
        raise InputError("mask_missing", cause, "Give --mask once for each case, in the same order.")
    return [
        _Case(" + ".join(map(str, paths)), dict(zip(given, paths, strict=True)), masks[index] if masks else None)
        for index, paths in enumerate(zip(*given.values(), strict=True))
    ]


def _input_and_path(study: "Study", argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    if path and name.lower() in study.inputs:
        return name.lower(), Path(path).expanduser()
    if len(study.inputs) > 1:
        # Swapped inputs would give a wrong answer and no error, so their order is never guessed.
        raise InputError("input_unknown", f"{argument} does not say which input it is.", _how_to_name(study))
    return study.inputs[0], Path(argument)


def _how_to_name(study: "Study") -> str:
    return f"Give each case as {' '.join(f'{name}=PATH' for name in study.inputs)}"


def _print(result: dict[str, Any]) -> None:
    if error := result.get("error"):
        note(f"{result['path']}: no answer. {error['cause']} {error['remedy']}")
        return
    likeliest = ", ".join(f"{item['label']} {item['probability']:.0%}" for item in result["classes"][:_CLASSES_SHOWN])
    model = f"{result['study']} version {result['model_version']}"
    say(f"{result['path']}: {result['label']} ({likeliest}; {model})")
    for text in result["notes"]:
        say(f"  Note: {text}")
