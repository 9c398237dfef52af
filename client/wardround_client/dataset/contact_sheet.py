"""A picture of what the model will see: a few cases of each class."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from wardround_client.dataset.domain import Domain

TILE_PX = 112
CAPTION_PX = 18
GAP_PX = 6
TILES_PER_LINE = 12
MIN_CASES_PER_CLASS = 2


def contact_sheet(domain: Domain, names: Mapping[int, str]) -> bytes:
    """A PNG with one line per class. A volume shows the middle slice of each plane, for each input."""
    members: dict[int, list[int]] = {}
    for index, case in enumerate(domain.cases):
        if len(members.setdefault(case.label, [])) < TILES_PER_LINE:
            members[case.label].append(index)
    tiles = len(_tiles(domain.pixels([0])[0]))
    per_line, case_px = max(MIN_CASES_PER_CLASS, TILES_PER_LINE // tiles), tiles * TILE_PX + GAP_PX
    line_px = 2 * CAPTION_PX + TILE_PX + GAP_PX
    sheet = Image.new("RGB", (per_line * case_px + GAP_PX, len(members) * line_px), "white")
    draw = ImageDraw.Draw(sheet)
    for line, label in enumerate(sorted(members)):
        top = line * line_px
        draw.text((GAP_PX, top + 2), names[label], "black", font_size=13)
        for place, index in enumerate(members[label][:per_line]):
            case, left = domain.cases[index], GAP_PX + place * case_px
            for step, tile in enumerate(_tiles(domain.pixels([index])[0])):
                sheet.paste(tile, (left + step * TILE_PX, top + CAPTION_PX))
            caption = f"row {case.row}" if case.row else case.path[-18 * tiles :]
            draw.text((left, top + CAPTION_PX + TILE_PX + 2), caption, "dimgray")
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    return content.getvalue()


def _tiles(pixels: np.ndarray) -> list[Image.Image]:
    """`pixels` is [inputs, views, 3, size, size]; a volume's views go plane by plane."""
    per_plane = max(1, pixels.shape[1] // 3)
    views = pixels[:, per_plane // 2 :: per_plane].reshape(-1, *pixels.shape[2:])
    return [Image.fromarray(view.transpose(1, 2, 0)).resize((TILE_PX, TILE_PX)) for view in views]
