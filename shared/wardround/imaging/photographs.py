"""JPEG, PNG, TIFF, BMP and WebP, as a viewer shows them."""

import warnings
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, reading
from wardround.imaging.in_flight import ROOM
from wardround.imaging.limits import MAX_PIXELS, require_size
from wardround.imaging.scans import Picture, fill_missing, sensor_white, to_bytes

_WHITE_IS_ZERO = 0

# Pillow warns of odd metadata, which is harmless, and of sizes that our own, lower limit then refuses.
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_photograph(entry: Entry) -> Picture:
    with reading(entry.name), entry.open() as file:
        stored = _open(file, entry.name)
        require_size(entry.name, stored.size, MAX_PIXELS)
        _require_one_page(stored, entry.name)
        ROOM.reserve(entry.name, stored.width * stored.height)
        notes = _rescale_deep_colour(stored, file)
        if stored.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            notes.append("Turned upright by its EXIF orientation.")
        ImageOps.exif_transpose(stored, in_place=True)
        image, changes = _from_deep_grey(stored) if stored.mode[0] in "IF" else _from_8_bits(stored)
    return Picture(name=entry.name, format=str(stored.format), image=image, notes=(*notes, *changes))


def _open(file: IO[bytes], name: str) -> Image.Image:
    try:
        return Image.open(file, formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
    except UnidentifiedImageError:
        raise damaged(name, "its header cannot be read") from None
    except Image.DecompressionBombError:
        raise ImageError(
            "image_too_large",
            f"{name} claims more than the limit of {MAX_PIXELS:,} pixels.",
            "Save it at a smaller size.",
        ) from None


def _require_one_page(image: Image.Image, name: str) -> None:
    # A phone's JPEG (MPO) carries depth maps and previews after the photograph.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    size = image.size
    image.seek(1)
    if image.size == size:  # A smaller second page is a thumbnail.
        raise ImageError(
            "several_images", f"{name} holds several pages or frames.", "Save the one to classify on its own."
        )
    image.seek(0)


def _rescale_deep_colour(image: Image.Image, file: IO[bytes]) -> list[str]:
    """Pillow keeps the top 8 of a colour's 16 bits. Where fewer are in use, this puts the right 8 in their place."""
    is_deep = image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    if not is_deep or image.format not in ("PNG", "TIFF") or np.asarray(image)[..., :3].max() >= 1 << 6:
        return []
    import imagecodecs  # Slow to import, and few pictures need it.

    file.seek(0)
    deep = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(file.read())
    if deep.shape[:2] != (image.height, image.width):
        return ["Only its darkest levels are in use, and they could not be spread."]
    colours = deep[..., [0, 0, 0] if deep.shape[2] < 3 else [0, 1, 2]]
    white = sensor_white(colours.max())
    bands = [Image.fromarray(to_bytes(colours[..., band], 0, white)) for band in range(3)]
    if image.mode == "RGBA":
        bands.append(Image.fromarray(to_bytes(deep[..., -1], 0, sensor_white(deep[..., -1].max()))))
    image.paste(Image.merge(image.mode, bands))
    return [f"Scaled to 8 bits, with 0 as black and {white} as white."]


def _from_8_bits(image: Image.Image) -> tuple[Image.Image, tuple[str, ...]]:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), ()
    layered = image.convert("RGBA")
    flat = Image.new("RGB", image.size)
    flat.paste(layered, mask=layered)
    is_opaque = layered.getchannel("A").getextrema()[0] == 255
    return flat.convert(mode), () if is_opaque else ("Made its transparent parts black.",)


def _from_deep_grey(image: Image.Image) -> tuple[Image.Image, tuple[str, ...]]:
    values = np.array(image, dtype=np.float32)
    notes = fill_missing(values)
    black, white = float(values.min()), float(values.max())
    if image.mode != "F" and black >= 0 and white < 2**16:
        black, white = 0, sensor_white(white)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        black, white = white, black
    note = f"Scaled to 8 bits, with {black:g} as black and {white:g} as white."
    return Image.fromarray(to_bytes(values, black, white)), (*notes, note)
