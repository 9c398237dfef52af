"""How large an input may be. Each limit is checked against what a header claims, before any pixel is read."""

import math
from collections.abc import Sequence

from wardround.errors import ImageError

MAX_PIXELS = 80_000_000
MAX_VOXELS = 300_000_000
MAX_VOXELS_4D = 1_200_000_000
MAX_FRAMES = 100_000
MAX_SIDE = 32_767
MAX_FILES = 20_000
MAX_SOURCE_BYTES = 2 << 30
MAX_HEADER_BYTES = 64 << 20


def require_size(name: str, shape: Sequence[int], limit: int) -> None:
    if math.prod(shape) > limit or max(shape) > MAX_SIDE:
        raise ImageError(
            "image_too_large",
            f"{name} claims {' x '.join(map(str, shape))} pixels; "
            f"the limit is {limit:,} in all and {MAX_SIDE:,} a side.",
            "Crop it to the region of interest, or export it again if the size is wrong.",
        )
