"""All that `site check` says of a folder: the survey that a round makes, and what only a person needs."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from wardround.cases.listing import Listing, open_listing
from wardround.cases.rows import Problem
from wardround.errors import InputError
from wardround.protocol.labels import NewLabel, numbered
from wardround.protocol.study import Study
from wardround_client.dataset.domain import Domain, OnProgress, label_refusal
from wardround_client.dataset.history import History
from wardround_client.dataset.loader import Loader
from wardround_client.dataset.survey import similar_labels

MAX_NAMED_PER_DIRECTORY = 10
TILE_PX = 112
CAPTION_PX = 18
GAP_PX = 6
TILES_PER_LINE = 12
MIN_CASES_PER_CLASS = 2


@dataclass(frozen=True)
class Review:
    listing: Listing
    domain: Domain
    names: dict[int, str]
    problems: list[Problem]
    refusal: InputError | None  # what a round would stop with

    @property
    def counts(self) -> dict[str, Counter[str]]:
        """Usable cases by label and split."""
        counts: dict[str, Counter[str]] = {name: Counter() for name in sorted(self.names.values())}
        for case in self.domain.cases:
            counts[self.names[case.label]][case.split] += 1
        return {name: splits for name, splits in counts.items() if splits}


def review(folder: Path, study: Study, cache: Path, on_progress: OnProgress, history: History) -> Review:
    """When the study lists no labels, every name in the folder is one."""
    listing = open_listing(folder, study)
    total, counts = listing.count()
    known = study.labels or [NewLabel(name=name) for name in counts]
    labels = numbered(known)
    listing.expect(labels)
    loader = Loader(listing, study, cache)
    domain = Domain(listing, loader, labels, lambda done: on_progress(done, total), history=history)
    refusal = label_refusal(counts, labels) or domain.refusal
    problems = [*domain.problems, *(() if study.labels else similar_labels(counts))]
    problems += _unlisted_images(listing, loader)
    if refusal is None:
        loader.cache.drop_unused()
        if not any(case.split == "test" for case in domain.cases):
            cause = "No usable case is in the test split, so this domain will have no test figures."
            problems.append(Problem("no_test_cases", None, None, cause, "Mark some patients as test."))
    return Review(listing, domain, {label.id: label.name for label in labels}, problems, refusal)


def _unlisted_images(listing: Listing, loader: Loader) -> Iterator[Problem]:
    """Images that no row names. Many in one directory, a series say, make one problem."""
    folder, listed = listing.folder, set(_listed(listing, loader))
    remedy = "Give it a row or a class folder, if it is meant to be used."
    for directory, files in folder.walk(skip=listed):
        images = [file for file in files if file not in listed and folder.is_image(file)]
        if len(images) > MAX_NAMED_PER_DIRECTORY:
            cause = f"{len(images)} image files here belong to no case, such as {images[0]}."
            yield Problem("unlisted", None, directory or ".", cause, remedy)
        else:
            yield from (Problem("unlisted", None, file, "It belongs to no case.", remedy) for file in images)


def _listed(listing: Listing, loader: Loader) -> Iterator[str]:
    """The files and directories that rows name, whether or not they became cases."""
    for row in listing.typed_rows():
        for path in filter(None, [row.path] if isinstance(row, Problem) else row.paths):
            with suppress(InputError):
                yield listing.folder.find(path)
        if not isinstance(row, Problem):
            with suppress(InputError):
                yield from listing.examination(row, loader.cache)


def contact_sheet(domain: Domain, names: Mapping[int, str], study: Study) -> bytes:
    """What the model will see, as a PNG with one line per class.

    A volume shows three views of each input: the middle of each plane, or of each third of its slabs.
    """
    members: dict[int, list[int]] = {}
    for index, case in enumerate(domain.cases):
        if len(members.setdefault(case.label, [])) < TILES_PER_LINE:
            members[case.label].append(index)
    tiles = len(_tiles(domain.pixels([0])[0], study))
    per_line, case_px = max(MIN_CASES_PER_CLASS, TILES_PER_LINE // tiles), tiles * TILE_PX + GAP_PX
    line_px = 2 * CAPTION_PX + TILE_PX + GAP_PX
    sheet = Image.new("RGB", (per_line * case_px + GAP_PX, len(members) * line_px), "white")
    draw = ImageDraw.Draw(sheet)
    for line, label in enumerate(sorted(members)):
        top = line * line_px
        draw.text((GAP_PX, top + 2), names[label], "black", font_size=13)
        for place, index in enumerate(members[label][:per_line]):
            case, left = domain.cases[index], GAP_PX + place * case_px
            for step, tile in enumerate(_tiles(domain.pixels([index])[0], study)):
                sheet.paste(tile, (left + step * TILE_PX, top + CAPTION_PX))
            caption = f"row {case.row}" if case.row else case.path[-18 * tiles :]
            draw.text((left, top + CAPTION_PX + TILE_PX + 2), caption, "dimgray")
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    return content.getvalue()


def _tiles(pixels: np.ndarray, study: Study) -> list[Image.Image]:
    """`pixels` is [inputs, views, 3, size, size]."""
    if study.whole:
        pixels = pixels[:, : study.whole.slab_pictures]
    per_plane = max(1, pixels.shape[1] // 3)
    views = pixels[:, per_plane // 2 :: per_plane].reshape(-1, *pixels.shape[2:])
    return [Image.fromarray(view.transpose(1, 2, 0)).resize((TILE_PX, TILE_PX)) for view in views]
