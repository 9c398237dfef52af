"""A site sends only a code when it fails. This gives the code its cause and remedy."""

from wardround.errors import RoundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import FailureCode

_UPGRADE = "Install the same wardround release at the site and the coordinator."
_OFFER = "Ask the site to run `wardround site add` on the folder."
_EXPLANATIONS: dict[FailureCode, tuple[str, str]] = {
    "site_offline": ("is offline", "Ask it to start `wardround site run` and to check its connection."),
    "protocol_mismatch": ("uses another protocol version", _UPGRADE),
    "preprocessing_mismatch": ("uses another preprocessing version", _UPGRADE),
    "backbone_mismatch": (
        "has a backbone whose hash is not the study's",
        "Give it the coordinator's backbone folder, to name in WARDROUND_BACKBONE.",
    ),
    "backbone_missing": (
        "cannot find or download the backbone",
        "Give it the backbone in a folder, to name in WARDROUND_BACKBONE.",
    ),
    "domain_not_offered": ("has not offered this domain to the study", _OFFER),
    "domain_changed": ("has changed the domain's cases since it offered them", _OFFER),
    "data_unusable": (
        "cannot use the domain's folder",
        "Ask it to run `wardround site check` on the folder.",
    ),
    "message_invalid": ("and the coordinator did not understand each other's message", _UPGRADE),
    "site_error": ("met an unexpected error", "Ask it to read its own log, which has the detail."),
}


def explain(domain: DomainRef, code: FailureCode) -> RoundError:
    cause, remedy = _EXPLANATIONS[code]
    return RoundError(code, f"Site {domain.site} (domain {domain.name}) {cause}.", f"{remedy} Then start a new round.")
