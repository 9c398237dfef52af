"""The terms that a site approves, in plain words for its data protection officer."""

from collections.abc import Iterable
from dataclasses import dataclass

from wardround.protocol.methods import method_of
from wardround.protocol.replies import PolicyName
from wardround_client.consent import trade
from wardround_client.consent.policy import MAX_AUC
from wardround_client.consent.proposal import Proposal
from wardround_client.consent.subtraction import Release
from wardround_client.consent.terms import Terms
from wardround_client.state import Membership

_LEVELS: tuple[PolicyName, ...] = ("strict", "standard", "trusting")
_NEVER_SENT = "Images, one patient's features, patient ids, file names, headers, or the text of an error."
_WHOLE_NETWORK = (
    "This study sends a whole network that was trained on these images, with a decoder that was trained to redraw "
    "them. Such a network can memorise images: whoever holds it may tell who was in the data, in a class of any "
    "size, and may recover likenesses of some images. The coordinator and every other site receive it, and clinicians "
    "all but the decoder. No policy protects against this, and neither the budget nor differential privacy bounds it. "
    "A withdrawal has the remaining sites train again from nothing."
)
_THE_TRADE = (
    "Someone who already has a patient's image may try to tell whether that patient was in this hospital's data, "
    "and so learn where they were treated and in which class they are. Shown one patient who was and one who was not, "
    "a guess is right 50 times in 100. Under strict and standard, this machine measures how often what it sends "
    "would let them be right, and adds noise until that is within the limit below. Noise costs accuracy, most of all "
    'in a small class: "worth" is how many patients without noise would teach as much, and is only a rough guide.'
)
_BY_WHOM = (
    "The coordinator sees all that is sent. Other sites are sent statistics in order to judge a round, and whoever "
    "holds two published versions, as a clinician may, can subtract them. So count on all three having it."
)
_MEASURED = (
    "This is a measured protection, and no proof. The limit holds for the average patient of each class, over all "
    "rounds together: an unusual patient may be easier to recognise. It assumes someone who knows the population, "
    "holds as many other patients of this hospital as are used here, and does not hold the other patients who are. "
    "It also assumes honest questions: a coordinator that shapes them to trap one patient can learn more, within the "
    "budget."
)
_OR_PROVEN = "Differential privacy (--epsilon) gives a proof, and costs more accuracy."
_UNPROTECTED = (
    "None: trusting adds no noise. Anyone above who has a patient's image can tell almost surely whether that patient "
    "was in the data, in a class of any size. Choose it only with partners whom a contract binds."
)
_RESULTS_BY_WHOM = (
    "The coordinator sees all that is sent. The study's clinicians, and readers of its report, see the results."
)
_EXACT_RESULTS = (
    "None: trusting adds no noise. Someone who has a patient's image and the model may be able to tell from the sums "
    "whether that patient was in the data. Choose it only with partners whom a contract binds."
)
_NO_RECALL = "Withdrawing cannot recall copies that others have made."


@dataclass(frozen=True)
class Section:
    """The first row of a `table` has its headings."""

    heading: str
    text: str
    table: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Wording:
    title: str
    sections: tuple[Section, ...]


def in_words(proposal: Proposal, membership: Membership) -> Wording:
    """Of terms that are in force, as they were approved."""
    offered = proposal.offered
    terms = offered.terms if offered.terms and proposal.is_in_force else proposal.terms
    settings = terms.study.settings
    role = "It only validates, and teaches nothing. Test patients" if terms.policy.validates else "Training patients"
    sections = [
        Section("Purpose", settings.purpose or "The study states none. Ask its coordinator."),
        Section("Ethics", settings.ethics or "The study names no ethics approval. Ask its coordinator."),
        Section("Data", f"{offered.folder}. {role}: {_listed(proposal.patients)}."),
        Section("Method", _method(terms)),
        Section("Backbone", _backbone(terms)),
        Section("Labels", _labels(terms)),
        Section("Sent", f"{_sent(terms)} `wardround site log` lists every message."),
        *_evaluation(terms),
        Section("Never sent", _NEVER_SENT),
        Section("Refreshes", _refreshes(terms)),
        Section("Policy", _policy(terms, proposal.spent)),
        *([Section("NETWORK", _WHOLE_NETWORK)] if terms.sends_network else _trade(terms, proposal.patients)),
        Section("Not hidden", _not_hidden(proposal)),
        *_earlier_releases(proposal),
        Section("Approval", _approval(terms) if proposal.is_in_force else "These terms are not approved yet."),
    ]
    title = f"Terms for {membership.site}/{offered.name} in the study {offered.study}, at {membership.url}"
    return Wording(title, tuple(sections))


def _method(terms: Terms) -> str:
    settings = terms.study.settings
    work = "summarises each class, and trains nothing"
    recipe = method_of(settings).recipe(settings)
    if terms.policy.validates:
        work = "classifies these cases by the study's versions, and trains nothing"
    elif terms.sends_network:
        work = f"trains {recipe.trains}, and summarises each class"
    elif recipe.epochs and not terms.is_protected:
        work = f"summarises each class, and may train {recipe.trains}"
    return (
        f"{settings.method.upper()}, on {settings.kind}s at {settings.size_px} px. This machine {work}. "
        "It runs only the code installed here. A task with any other setting is refused."
    )


def _backbone(terms: Terms) -> str:
    if not method_of(terms.study.settings).has_backbone:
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
            "A keyed hash of the cases and then, once and with noise added, each class's number of patients and mean "
            "features, and how the patients vary along a few directions."
        )
    counts = "A keyed hash of the cases, and their exact number by class."
    if terms.policy.validates:
        return f"{counts} Progress, and the sums below. Nothing of the cases' features."
    if terms.is_protected:
        return (
            f"{counts} Once, and with noise added: each class's mean features, and how the patients vary along a few "
            "directions. In each round: progress, whether the new model harms this hospital's patients, and sums "
            "over patients of how sure and how often right it is. Those sums get noise, or are withheld, wherever "
            "exact ones would pass the limit."
        )
    weights = "the whole network's weights" if terms.sends_network else "the adapter's weights"
    if not method_of(terms.study.settings).has_backbone:
        weights += ", the mean and the spread of all images' colour and texture"
    return (
        f"{counts} In a round, and with no noise: each class's mean features, the main directions in which patients "
        f"vary, {weights}, sums over patients of how sure and how often right the model is, and progress."
    )


def _evaluation(terms: Terms) -> Iterable[Section]:
    if terms.policy.epsilon:
        return
    texts = [
        "When the coordinator has a version evaluated: how many patients there are, and sums over the test patients of "
        "the probabilities that they get and of how often the answers are right."
    ]
    if not terms.policy.validates:
        texts.append(
            "That includes how often the version beats a model that this machine makes alone, and keeps. To fit a "
            "threshold: such sums over the held-out patients of a class."
        )
    groupings = [f"{each.column} ({', '.join(each.names)})" for each in terms.study.settings.subgroups]
    if groupings:
        texts.append(f"Results are also sent apart, with their numbers of patients, by: {'; '.join(groupings)}.")
    if terms.is_protected:
        texts.append("The sums get noise, or are withheld, wherever exact ones would pass the limit.")
    else:
        texts.append("The sums are exact, however few patients they hold.")
    yield Section("Results", " ".join(texts))


def _refreshes(terms: Terms) -> str:
    settings = terms.study.settings
    if terms.policy.epsilon:
        return "None. Whenever the domain is asked again, it repeats the same noised answer."
    if not terms.policy.refreshes:
        return "Not included: the domain answers one round. It judges no later one, and a rebuild needs a new approval."
    if terms.policy.validates:
        return "Included: this machine scores any version of the study without asking, until you withdraw."
    if terms.sends_network:
        replayed = method_of(settings).recipe(settings).replayed_cases
        return (
            "Included: in later rounds this machine renews its statistics or trains again without asking, until you "
            f"withdraw. Up to {replayed:,} of these cases are replayed when another domain of this site trains."
        )
    work = "repeats the same noised statistics" if terms.is_protected else "renews its statistics"
    return f"Included: in later rounds this machine {work} and judges the model without asking, until you withdraw."


def _policy(terms: Terms, spent: int) -> str:
    policy = terms.policy
    sizes = f"A class needs {policy.patients_per_class} patients, and the domain {policy.patients_per_domain}."
    if policy.validates:
        sizes = f"The domain needs {policy.patients_per_domain} patients."
    if policy.epsilon:
        return (
            f"Differential privacy at epsilon {policy.epsilon:g}, for each patient. {sizes} The noisy counts decide "
            "which classes are large enough. The coordinator cannot change any of this."
        )
    return (
        f"{policy.level}. {sizes} These cases may answer {policy.budget:,} questions in all, and have answered "
        f"{spent:,}. The coordinator cannot change any of this."
    )


def _trade(terms: Terms, patients: dict[str, int]) -> list[Section]:
    policy = terms.policy
    if policy.validates:
        return [Section("By whom", _RESULTS_BY_WHOM), Section("Protection", _protection_of_results(terms))]
    chosen = None if policy.epsilon else policy.level
    headings = ("Class", "Patients", *(f"{level} (chosen)" if level == chosen else level for level in _LEVELS))
    rows = [(label, f"{count:,}", *(_cell(count, level) for level in _LEVELS)) for label, count in patients.items()]
    sections = [
        Section("The trade", _THE_TRADE, (headings, *rows)),
        Section("By whom", _BY_WHOM),
        Section("Protection", _protection(terms)),
    ]
    forecast = trade.forecast([patients], chosen, terms.study.settings.measurements) if chosen else None
    return [*sections, Section("Too small", forecast)] if forecast else sections


def _cell(patients: int, level: PolicyName) -> str:
    if level == "trusting":
        return f"almost surely; worth {patients:,}"
    return f"at most {100 * MAX_AUC[level]:.0f} in 100; worth {trade.in_words(trade.worth(patients, level))}"


def _protection(terms: Terms) -> str:
    if terms.policy.epsilon:
        return (
            "Differential privacy takes the place of those three policies. It is a proof, for every patient and "
            "against anyone: the smaller the epsilon, the less can be told. The model learns far less from such a "
            "domain."
        )
    return f"{_MEASURED} {_OR_PROVEN}" if terms.is_protected else _UNPROTECTED


def _protection_of_results(terms: Terms) -> str:
    if not terms.is_protected:
        return _EXACT_RESULTS
    return (
        "Someone who has a patient's image may try to tell from the sums whether that patient was in this hospital's "
        "data. Shown one who was and one who was not, a guess is right 50 times in 100, and they at most "
        f"{100 * MAX_AUC[terms.policy.level]:.0f}. {_MEASURED}"
    )


def _not_hidden(proposal: Proposal) -> str:
    terms, limits = proposal.terms, ["That this hospital takes part, and how long it computes."]
    if not terms.policy.epsilon:
        limits.append("How many patients it has in each class, and how much noise they need, if any.")
    if terms.is_protected and not proposal.has_patient_ids:
        limits.append("Some cases have no patient id: for those the noise protects each image, not each patient.")
    if terms.is_protected and proposal.exact:
        limits.append(f"Patients who are in a release without noise ({_names(proposal.exact)}) stay recognisable.")
    return " ".join([*limits, _NO_RECALL])


def _earlier_releases(proposal: Proposal) -> Iterable[Section]:
    noised = [each for each in proposal.others if each not in proposal.exact]
    if proposal.is_held:
        yield Section("HELD", _subtraction(proposal))
    if proposal.is_forgotten:
        yield Section(
            "HELD",
            "The site has lost the record of an earlier approval, so it cannot tell what these patients have been "
            "exposed to already. Restore its state folder from a backup, if there is one.",
        )
    if noised:
        yield Section("HELD" if proposal.exposed_again or proposal.draws_again else "Earlier", _again(proposal, noised))


def _again(proposal: Proposal, noised: list[Release]) -> str:
    already = f"Some of these patients are in another release with noise ({_names(noised)})."
    if not proposal.terms.is_protected:
        return f"{already} This one has no noise, and ends their protection."
    texts = [already]
    if proposal.draws_again:
        texts.append(f"With this one, their epsilon adds up to {proposal.total_epsilon:g}.")
    if not all(each.epsilon for each in (proposal.release, *noised)):
        texts.append("The exposures add up, so those patients can be recognised more often than either allows.")
    return " ".join(texts)


def _subtraction(proposal: Proposal) -> str:
    names = _names([each for each in proposal.overlapping if each in proposal.others])
    return (
        f"These cases differ from an earlier release ({names}) by as few as {proposal.exposed} patient(s) in a class "
        "or split. A coordinator that kept the earlier statistics can subtract them, and so learn those patients' "
        "labels and, as far as no noise hides them, their own features. Sent under the same name, they replace the "
        "earlier release, which the coordinator then purges; this site cannot check that. To avoid the risk, withdraw "
        "the domain and do not send it again."
    )


def _approval(terms: Terms) -> str:
    approval = terms.approval
    if not approval:
        return "Approved under an earlier release of wardround, which did not record by whom or when."
    accepted = f" Risks accepted by name: {', '.join(approval.accepted)}." if approval.accepted else ""
    return f"Approved by {approval.by} on {approval.at:%Y-%m-%d at %H:%M} UTC.{accepted}"


def _names(releases: list[Release]) -> str:
    return ", ".join(sorted({f"{each.name} in {each.study}" for each in releases}))


def _listed(patients: dict[str, int]) -> str:
    return ", ".join(f"{label} {count}" for label, count in patients.items())
