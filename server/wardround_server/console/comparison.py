"""Two versions side by side, on the test cases that both have scored and on no others."""

from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.views import Score
from wardround_server.console.figures import Figure, Results

NOT_IN_IT = "not in it"


class Comparison:
    """`whole` has each version's own results, and `shared` those on the common cases.

    `left_out` says why each other domain is not among these.
    """

    def __init__(self, first: Manifest, second: Manifest) -> None:
        pair = first, second
        self.domains = list(dict.fromkeys(result.domain.id for version in pair for result in version.domains))
        reasons = {domain: _why_not_compared(domain, first, second) for domain in self.domains}
        self.left_out = {domain: reason for domain, reason in reasons.items() if reason}
        self.whole = [Results(version) for version in pair]
        self.shared = [Results(self._on_shared_cases(version)) for version in pair]

    @property
    def recalls(self) -> dict[str, list[Figure]]:
        """By the label's name in the second version, which may have been corrected since the first."""
        names = {label.id: label.name for results in self.shared for label in results.manifest.study.labels}
        rows = {name: [_recall(results, label_id) for results in self.shared] for label_id, name in names.items()}
        return {name: row for name, row in rows.items() if row != [NOT_IN_IT] * 2}

    def _on_shared_cases(self, version: Manifest) -> Manifest:
        shared = tuple(result for result in version.domains if result.domain.id not in self.left_out)
        return version.model_copy(update={"domains": shared})


def _recall(results: Results, label_id: int) -> Figure:
    labels = results.manifest.study.labels
    return results.recalls.get(labels[label_id].name, NOT_IN_IT) if label_id < len(labels) else NOT_IN_IT


def _why_not_compared(domain: str, first: Manifest, second: Manifest) -> str | None:
    scored = []
    for version in first, second:
        result = _result_of(domain, version)
        if result is None:
            return f"not in version {version.version}"
        score = Score.of(result)
        if score is None:
            return f"no score in version {version.version}"
        scored.append((result.domain.digest, score.cases))
    return None if scored[0] == scored[1] else "its cases have changed"


def _result_of(domain: str, version: Manifest) -> DomainResult | None:
    return next((result for result in version.domains if result.domain.id == domain), None)
