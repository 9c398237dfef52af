"""The terms that a site approves, in plain words."""

import shutil
import textwrap

from wardround_cli.terminal import plain, say
from wardround_client.consent.policy import FEW_PATIENTS
from wardround_client.consent.proposal import Proposal
from wardround_client.consent.subtraction import Release
from wardround_client.consent.terms import Terms
from wardround_client.state import Membership

_INDENT = 14
_WHOLE_NETWORK = (
    "This study sends a whole network that was trained on these images, with a decoder that was trained to redraw "
    "them. Such a network can memorise images: whoever holds it may tell who was in the data, in a class of any "
    "size, and may recover likenesses of some images. The coordinator and every other site receive it, and clinicians "
    "all but the decoder. Neither the budget nor differential privacy bounds this. A withdrawal has the remaining "
    "sites train again from nothing."
)


def print_terms(proposal: Proposal, membership: Membership) -> None:
    offered, terms = proposal.offered, proposal.terms
    say("")
    say(f"Terms for {membership.site}/{offered.name} in the study {offered.study}, at {membership.url}")
    sections = {
        "Data": _data(proposal),
        "Method": _method(terms),
        "Backbone": _backbone(terms),
        "Labels": _labels(terms),
        "Sent": _sent(terms),
        "Never sent": "Images, one patient's features, patient ids, file names, headers, or the text of an error.",
        "Refreshes": _refreshes(terms),
        "Policy": _policy(proposal),
        "Not hidden": _not_hidden(proposal),
    }
    if terms.sends_network:
        sections["NETWORK"] = _WHOLE_NETWORK
    if proposal.is_held:
        sections["HELD"] = _subtraction(proposal)
    if private := [each for each in proposal.others if each.epsilon]:
        sections["Epsilon"] = f"Some of these patients are in a private release already ({_names(private)}). " + (
            f"With this one, their epsilon adds up to {proposal.total_epsilon:g}."
            if proposal.draws_again
            else "This one has no noise, and ends their guarantee."
        )
    width = min(shutil.get_terminal_size((110, 0)).columns, 110)
    for heading, text in sections.items():
        lines = textwrap.wrap(plain(text), max(width - _INDENT, 30), break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(lines):
            say(f"  {'' if index else heading}".ljust(_INDENT) + line)
    say("")


def _data(proposal: Proposal) -> str:
    return f"{proposal.offered.folder}. Training patients: {_listed(proposal.patients)}."


def _method(terms: Terms) -> str:
    settings = terms.study.settings
    epochs = settings.recipe.epochs
    work = f"trains a small adapter for {epochs} epoch(s), and " if epochs and not terms.policy.epsilon else ""
    if drdn := settings.drdn:
        work = f"trains a whole network ({drdn.depth} blocks, {drdn.width} wide) for {drdn.epochs} epoch(s), and "
    return (
        f"{settings.method.upper()}, on {settings.kind}s at {settings.size_px} px. This machine {work}summarises "
        "each class. It runs only the code installed here. A task with any other setting is refused."
    )


def _backbone(terms: Terms) -> str:
    if terms.sends_network:
        return "None: the network is learnt from scratch, and nothing is downloaded."
    return f"{terms.study.settings.backbone} (SHA-256 {terms.study.backbone_sha256[:12]})"


def _labels(terms: Terms) -> str:
    labels = terms.study.labels
    return (
        f"{', '.join(label.name for label in labels)}. The list may grow from {len(labels)} to {terms.max_labels} "
        "without a new approval."
    )


def _sent(terms: Terms) -> str:
    if terms.policy.epsilon:
        return (
            "A keyed hash of the cases and then, once, each class's number of patients and mean features, with noise "
            "added. `wardround site log` lists every message."
        )
    weights = "the whole network's weights" if terms.sends_network else "the adapter's weights"
    return (
        "A keyed hash of the cases, and their number by class. In a round: each class's mean features, a few columns "
        f"of their covariance, {weights}, sums of right and wrong answers on held-out and test patients, "
        "coarse histograms of how sure the model is and how far cases lie from the means, "
        "and progress. `wardround site log` lists every message."
    )


def _refreshes(terms: Terms) -> str:
    if terms.policy.epsilon:
        return "None. Whenever the domain is asked again, it repeats the same noised answer."
    if terms.policy.refreshes and (drdn := terms.study.settings.drdn):
        return (
            "Included: in later rounds this machine renews its statistics or trains again without asking, until you "
            f"withdraw. Up to {drdn.exemplars:,} of these cases are replayed when another domain of this site trains."
        )
    if terms.policy.refreshes:
        return "Included: in later rounds this machine renews its statistics without asking, until you withdraw."
    return "Not included: the domain answers one round. Its statistics then age, and a rebuild needs a new approval."


def _policy(proposal: Proposal) -> str:
    policy = proposal.terms.policy
    sizes = f"A class needs {policy.patients_per_class} patients, and the domain {policy.patients_per_domain}."
    if policy.epsilon:
        return (
            f"{sizes} Differential privacy at epsilon {policy.epsilon:g}, for each patient; the noisy counts decide "
            "which classes are large enough. The model learns far less from such a domain: see docs/security.md. "
            "The coordinator cannot change any of this."
        )
    return (
        f"{policy.level}. {sizes} These cases may answer {policy.budget:,} questions in all, and have answered "
        f"{proposal.spent:,}. The coordinator cannot change any of this."
    )


def _not_hidden_by_noise(proposal: Proposal) -> str:
    limits = ["That this hospital takes part, and how long it computes. Epsilon bounds what is said of a patient."]
    if not proposal.has_patient_ids:
        limits.append("Some cases have no patient id: for those it protects each image, not each patient.")
    if exact := [each for each in proposal.others if not each.epsilon]:
        limits.append(f"Patients who are in a release without noise ({_names(exact)}) have no such guarantee.")
    return " ".join(limits)


def _not_hidden(proposal: Proposal) -> str:
    if proposal.terms.policy.epsilon:
        return _not_hidden_by_noise(proposal)
    few = {label: count for label, count in proposal.patients.items() if count <= FEW_PATIENTS}
    here = f"Here that is: {_listed(few)}." if few else "No class here is that small."
    if any(count < FEW_PATIENTS for count in few.values()):
        here += f" --policy strict leaves out those under {FEW_PATIENTS}."
    return (
        "Someone who has a patient's image and what is sent can guess, better than chance, whether that patient was "
        f"in the data, most of all in a class of {FEW_PATIENTS} patients or fewer. {here} A coordinator "
        "that chooses its questions to trap a patient learns more, within the budget. Withdrawing cannot recall "
        "copies that others have made."
    )


def _subtraction(proposal: Proposal) -> str:
    names = _names([each for each in proposal.overlapping if each in proposal.others])
    return (
        f"These cases differ from an earlier release ({names}) by as few as {proposal.exposed} patient(s) in a class "
        "or split. A coordinator that kept the earlier statistics can subtract them, and so learn those patients' "
        "own features and labels. Sent under the same name, they replace the earlier release, which the coordinator "
        "then purges; this site cannot check that. To avoid the risk, withdraw the domain and do not send it again."
    )


def _names(releases: list[Release]) -> str:
    return ", ".join(sorted({f"{each.name} in {each.study}" for each in releases}))


def _listed(patients: dict[str, int]) -> str:
    return ", ".join(f"{label} {count}" for label, count in patients.items())
