"""What one set of cases has been exposed to, over every round of every study that sees them alike."""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import TypeAdapter

from wardround.errors import InputError
from wardround.files import write_atomically
from wardround.protocol import wire
from wardround.protocol.base import Frozen
from wardround.protocol.tasks import StudyState
from wardround_client.consent.ledger import LEDGER_FILE, open_ledger
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import Domain

if TYPE_CHECKING:
    from wardround.learning.exposure import NoisySum

R = TypeVar("R", bound=Frozen)
# Takes its allowance, and its noise's key.
Release = Callable[[float, bytes], "NoisySum"]

NOISE_KEY_FILE = "noise.key"
_KEY_BYTES = 32
# A release takes only a share of what is left, so a domain never runs dry. Its answers only grow less certain.
USUAL_SHARE = 0.25
_LEAST_ALLOWANCE = 1e-12


def account_name(study: StudyState, domain: Domain, policy: Policy) -> str:
    """The same for any two releases that would hold the same statistics. The noise depends on it."""
    held = {case.label for case in domain.cases}
    labels = [(label.id, label.name) for label in study.labels if label.id in held]
    protection = [policy.level, policy.patients_per_class, policy.epsilon]
    facts = [domain.digest, domain.secret, study.backbone_sha256, labels, protection, *study.settings.embedding_options]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def set_noise_key(state: Path, key: bytes) -> None:
    write_atomically(state / NOISE_KEY_FILE, key)


class Account:
    """It is kept in the ledger of the `state` folder. Its noise comes from a key that never leaves that folder."""

    def __init__(self, state: Path, name: str) -> None:
        self._ledger = state / LEDGER_FILE
        self._name = name
        if not (state / NOISE_KEY_FILE).exists():
            set_noise_key(state, secrets.token_bytes(_KEY_BYTES))
        self._key = (state / NOISE_KEY_FILE).read_bytes()
        if len(self._key) < _KEY_BYTES:
            cause = f"{state / NOISE_KEY_FILE} is damaged, so its noise could be guessed."
            raise InputError("state_damaged", cause, "Restore it from a backup, or delete it to get a new one.")

    def noise_key(self, question: bytes) -> bytes:
        return hmac.digest(self._key, self._name.encode() + question, "sha256")

    def sent(self, kind: type[R]) -> R | None:
        """The one release of this `kind`, if it has been made."""
        with open_ledger(self._ledger) as ledger:
            stored = ledger.statistics(self._name, kind.__name__)
        return wire.decode(stored, TypeAdapter(kind)) if stored else None

    def once(self, kind: type[R], make: Callable[[], R]) -> R:
        """Noise that was drawn twice could be averaged away, so the first release of a `kind` stands for good."""
        first = self.sent(kind)
        if first:
            return first
        made = wire.encode(make())
        with open_ledger(self._ledger, writing=True) as ledger:
            return wire.decode(ledger.keep_statistics(self._name, kind.__name__, made), TypeAdapter(kind))

    def spent(self, patients: str) -> float:
        with open_ledger(self._ledger) as ledger:
            return ledger.exposure(self._name, patients)

    def spend(
        self, patients: str, limit: float, statistic: bytes, release: Release, share: float = USUAL_SHARE
    ) -> "NoisySum":
        """Makes the `release` of a `statistic` about some `patients`, whose exposures may add up to `limit`.

        Its allowance is this `share` of what they have left. The same statistic gets the same again, and costs nothing.
        """
        noise_key = self.noise_key(hashlib.sha256(patients.encode() + statistic).hexdigest().encode())
        # After the site's key is lost the same statistic has other noise, and so is paid for again.
        question = hashlib.sha256(noise_key).hexdigest()
        with open_ledger(self._ledger, writing=True) as ledger:
            left = limit - ledger.exposure(self._name, patients)
            allowance = ledger.allowance(self._name, question) or max(share * left, _LEAST_ALLOWANCE)
            released = release(allowance, noise_key)
            ledger.expose(self._name, patients, question, allowance, released.exposure)
        return released
