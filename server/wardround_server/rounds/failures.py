"""A site sends only a code when it fails. This gives the code its cause and remedy."""

from wardround.errors import RoundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import FailureCode

_UPGRADE = "Install the same wardround release at the site and the coordinator."
_OFFER = "Ask the site to run `wardround site add` on the folder."
_EXPLANATIONS: dict[FailureCode, tuple[str, str]] = {
    "site_offline": ("is offline", "Ask it to start `wardround site run` and to check its connection."),
    "site_stuck": (
        "is connected, but its work made no progress in the time allowed",
        "Ask it to check the disk or network share that holds the folder, and to restart `wardround site run`.",
    ),
    "protocol_mismatch": ("uses another protocol version", _UPGRADE),
    "preprocessing_mismatch": ("uses another preprocessing version", _UPGRADE),
    "backbone_mismatch": (
        "received a backbone whose hash is not the study's",
        "Start the round again. If that fails, a proxy at the site may be changing downloads.",
    ),
    "backbone_missing": (
        "could not download the backbone from the coordinator",
        "Start the round again. The site's log has the reason.",
    ),
    "domain_not_offered": ("has not offered this domain to the study", _OFFER),
    "domain_changed": ("has changed the domain's cases since it offered them", _OFFER),
    "data_unusable": (
        "cannot use the domain's folder",
        "Ask it to run `wardround site check` on the folder.",
    ),
    "message_invalid": ("and the coordinator did not understand each other's message", _UPGRADE),
    "contribution_invalid": (
        "sent figures that the method cannot give, such as a wrong shape, an impossible count or too large a weight",
        "Nothing of it was used. Ask the site to reinstall wardround and to check its hardware.",
    ),
    "not_approved": (
        "has not approved the study's terms as they now stand",
        "Ask it to run `wardround site approve`.",
    ),
    "refresh_declined": (
        "has approved one round and no later refreshes",
        "Ask it to run `wardround site approve --refreshes`.",
    ),
    "budget_spent": (
        "has given all the answers that its budget allows",
        "Ask whether it will allow more answers, with `wardround site approve --budget N`.",
    ),
    "policy_refused": (
        "was asked for something that its policy does not allow",
        "Ask it to read its own log, which names the rule. The coordinator cannot change a site's policy.",
    ),
    "disk_full": ("has no room on its disk", "Ask it to free space, and to run `wardround site doctor`."),
    "site_error": ("met an unexpected error", "Ask it to read its own log, which has the detail."),
}


def explain(domain: DomainRef, code: FailureCode) -> RoundError:
    cause, remedy = _EXPLANATIONS[code]
    return RoundError(code, f"Site {domain.site} (domain {domain.name}) {cause}.", f"{remedy} Then start a new round.")
