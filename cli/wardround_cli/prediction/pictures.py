"""A heat map as one picture: the hottest views as the model saw them, and under each the same with its heat."""

import base64
import io

from PIL import Image, ImageDraw

from wardround.protocol.results import HeatView, Prediction
from wardround.reports.wording import UNFAMILIAR

_MAX_VIEWS = 4
_SIDE_PX = 336
_LINE_PX = 22


def heat_map_png(prediction: Prediction) -> bytes:
    views = (prediction.heat_map or ())[:_MAX_VIEWS]
    sheet = Image.new("RGB", (len(views) * _SIDE_PX, 2 * _SIDE_PX + 3 * _LINE_PX))
    for column, view in enumerate(views):
        picture, left = _decoded(view.picture_png), column * _SIDE_PX
        sheet.paste(picture, (left, _LINE_PX))
        sheet.paste(Image.alpha_composite(picture, _decoded(view.overlay_png)), (left, _LINE_PX + _SIDE_PX))
        _write(sheet, left, 0, _caption(view))
    bottom = _LINE_PX + 2 * _SIDE_PX
    _write(sheet, 0, bottom, "Research use only" + f": {UNFAMILIAR}" * prediction.unfamiliar)
    _write(sheet, 0, bottom + _LINE_PX, f"Version {prediction.model_version} of {prediction.study}")
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _caption(view: HeatView) -> str:
    parts = "" if view.input == "path" else view.input, f"{view.plane} slice {view.slice}" if view.plane else ""
    return ", ".join(filter(None, parts)) or "As the model saw it"


def _decoded(png: str) -> Image.Image:
    image = Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]).convert("RGBA")
    return image.resize((_SIDE_PX, _SIDE_PX), Image.Resampling.BICUBIC)


def _write(sheet: Image.Image, left: int, top: int, text: str) -> None:
    ImageDraw.Draw(sheet).text((left + 6, top + 3), text, "white", font_size=14)
