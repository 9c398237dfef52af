"""What every report says of a prediction, in words."""

from wardround.protocol.results import Prediction

UNFAMILIAR = "unfamiliar image"
RESEARCH_USE = "Research use only. wardround is no medical device, and must not be used to diagnose or treat anyone."


def model_name(prediction: Prediction) -> str:
    return f"wardround study {prediction.study}, model version {prediction.model_version}"


def conclusion(prediction: Prediction) -> str:
    if prediction.label is None:
        return f"Answer: {UNFAMILIAR}. No class is named."
    likeliest = f"{prediction.label} ({percent(prediction.classes[0].probability)})"
    return f"Likeliest class: {likeliest}. Label set: {'; '.join(prediction.label_set)}."


def percent(probability: float) -> str:
    """Never rounded to certainty."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"
