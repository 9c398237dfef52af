"""The API's messages in the console's words. Those speak of commands and routes, and a page has forms and tabs."""

import re

from markupsafe import Markup, escape

_RELOAD = "Reload the page to see how things stand."
_UNDER_VERSIONS = "Versions lists those that there are."
_NEW_TOKEN = "Ask the admin of this service for a new one."
_PICK = "Pick one above, and classify again."
_NO_PAGE = "There is no page at this address."

_CAUSES = {"route_not_found": _NO_PAGE, "method_not_allowed": _NO_PAGE}
_REMEDIES = {
    "route_not_found": "Check the address.",
    "method_not_allowed": "Check the address.",
    "request_invalid": "Correct it and try again.",
    "cross_site_request": "Nothing was changed. Use the console's own forms.",
    "token_invalid": "Check that it was copied whole, or ask the admin of this service for a new one.",
    "token_expired": _NEW_TOKEN,
    "token_revoked": _NEW_TOKEN,
    "rate_limited": "Wait a few seconds, and try again.",
    "study_not_found": "Studies lists those that there are.",
    "study_exists": "Choose another name.",
    "backbone_missing": (
        "Check the backbone's name, and that the coordinator can reach huggingface.co. "
        "Or have the model's files put in a folder on the coordinator, and give that folder as the backbone."
    ),
    "site_not_found": _RELOAD,
    "round_not_found": _RELOAD,
    "token_not_found": _RELOAD,
    "domain_not_found": _RELOAD,
    "site_revoked": "Invite it again under Sites, or withdraw its domains under Rounds.",
    "site_unconfirmed": (
        "Ask it to start `wardround site run`. If it cannot, ask whether it has withdrawn. "
        "Withdraw its domains under Rounds, or else vouch for it under Sites. Then start a new round."
    ),
    "domain_not_offered": (
        "If the site has withdrawn it, withdraw it under Rounds too. If not, "
        "ask the site to run `wardround site add` and `wardround site approve`. Then start a new round."
    ),
    "domain_changed": (
        "Once the site has run `wardround site add` and `wardround site approve`, start a round with that domain."
    ),
    "domain_only_validates": "Evaluate a version there from its model card.",
    "domain_not_evaluated": "Start its round under Rounds, or leave it out.",
    "study_archived": "Reopen it under Studies first.",
    "rebuild_needed": "Withdraw that domain under Rounds.",
    "version_not_found": _UNDER_VERSIONS,
    "version_purged": _UNDER_VERSIONS,
    "version_withdrawn": "Use the version that the withdrawal makes.",
    "version_superseded": "Use the published version, or roll back under Versions.",
    "version_rejected": "Have the site check its data, or publish it all the same under Versions.",
    "published_version_changed": "Start the round again to build on it, or publish its version under Versions.",
    "four_dimensions": "Export just the one volume that is meant.",
    "several_series": "Choose the files of one series.",
    "slices_missing": "Export the whole series again.",
    "cine": "Export the one frame that is meant, or a 3D series.",
    "too_many_parts": "Export the series as one file, such as NIfTI.",
}
_PHRASES = {
    r"^The request is not valid: (query|path)\..*": _NO_PAGE,
    r"^The request is not valid: ": "",
    # What a library says of a damaged file or a failed download helps only a programmer.
    r"(?<=is damaged or cut off): .*": ".",
    r" \(\w+(Error|Exception|Timeout)\)": "",
    r" To pick from: .*": "",
    r'kind = "volume"': "the kind 3D volume",
    r"from \[recipe\]; .*": "of the training settings.",
    r'\[drdn\] needs method = "drdn"': "The settings under DRDN need the method drdn",
}
# A site's commands stay, since the coordinator passes those on.
_OF_A_TERMINAL = re.compile(r"`wardround (?!site )|^[^`]* --\w|/docs\b")
_COMMAND = re.compile(r"`(wardround [^`]*)`")


def cause_in_console(code: str, cause: str) -> str:
    for pattern, words in _PHRASES.items():
        cause = re.sub(pattern, words, cause)
    return _CAUSES.get(code, cause)


def remedy_in_console(code: str, remedy: str, has_choices: bool = False) -> str:
    if has_choices:
        return _PICK
    sentences = re.split(r"(?<=\.) ", _REMEDIES.get(code, remedy))
    return " ".join(sentence for sentence in sentences if not _OF_A_TERMINAL.search(sentence)) or _RELOAD


def with_commands(text: str) -> Markup:
    """The API quotes a command in backticks."""
    return Markup(_COMMAND.sub(r"<code>\1</code>", str(escape(text))))
