"""One medical image classifier, taught by hospitals in turn. Research software; no medical device."""

from typing import TYPE_CHECKING

from wardround.errors import ImageError, InputError, WardroundError
from wardround.interface import Model, load

if TYPE_CHECKING:
    from wardround.protocol.results import Prediction
else:

    def __getattr__(name: str) -> type:
        """`Prediction` brings in pydantic and numpy, for which every command's start would wait."""
        if name != "Prediction":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from wardround.protocol.results import Prediction

        return Prediction


__all__ = ["ImageError", "InputError", "Model", "Prediction", "WardroundError", "load"]
