"""What every report says of a prediction, in words."""

from wardround.protocol.results import Flag, Prediction

UNFAMILIAR = "unfamiliar image"
RESEARCH_USE = "Research use only. wardround is no medical device, and must not be used to diagnose or treat anyone."


def model_name(prediction: Prediction) -> str:
    return f"wardround study {prediction.study}, model version {prediction.model_version}"


def conclusion(prediction: Prediction) -> str:
    if prediction.label is None:
        return " ".join([f"Answer: {UNFAMILIAR}. No class is named.", *map(flag_in_words, prediction.flags)])
    likeliest = f"{prediction.label} ({percent(prediction.classes[0].probability)})"
    answer = f"Likeliest class: {likeliest}. Label set: {'; '.join(prediction.label_set)}."
    return " ".join([answer, *map(flag_in_words, prediction.flags)])


def flag_in_words(flag: Flag) -> str:
    aim = f"{100 * flag.sensitivity:g}% sensitivity"
    if flag.flagged is None:
        return f"Not assessed for {flag.label}, so it is not ruled out."
    return f"{'Flagged' if flag.flagged else 'Not flagged'} for {flag.label}, at a threshold that aims at {aim}."


def percent(probability: float) -> str:
    """Never rounded to certainty."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"
