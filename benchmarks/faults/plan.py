"""Which fault strikes in which phase of which round."""

import random
from dataclasses import dataclass
from itertools import product

# A phase's question and its answer, as they are named on the wire. The other two phases are seen on disk.
MESSAGES = {
    "embed": ("embed", "means"),
    "solve": ("solve", "directions"),
    "project": ("project", "scatter"),
    "calibrate": ("calibrate", "losses"),
    "merge": ("factors",),
    "compare": ("compare", "comparison"),
    "gauge": ("gauge", "histograms"),
    "score": ("score", "scores"),
}
PHASES = ("embed", "solve", "project", "calibrate", "train", "merge", "compare", "gauge", "score", "store")
KILLS = ("kill worker", "kill SuperNode", "kill SuperLink", "kill coordinator")
# How many of each, and in which phases. In this order there is always a free place for the next.
_OTHERS = {
    "full disk at site": (2, PHASES[:5]),
    "repeated messages": (4, tuple(MESSAGES)),
    "late message": (4, tuple(MESSAGES)),
    "full disk at coordinator": (2, PHASES[:-1]),
    "network cut": (2, PHASES[:-1]),
}
_ROUNDS = 6


@dataclass(frozen=True)
class Fault:
    """It strikes while `message` is on its way. A fault at a site hits the one that arrives, or else the other."""

    kind: str
    phase: str
    message: str | None = None
    at_arrival: bool = True

    def __str__(self) -> str:
        return f"{self.kind} in {self.phase}" + (f", at the message {self.message}" if self.message else "")


@dataclass(frozen=True)
class Plan:
    """The sites bring one domain a round, in turn."""

    sites: tuple[str, ...]
    rounds: tuple[tuple[Fault, ...], ...]


SHORT = Plan(
    sites=("north",),
    rounds=(
        (Fault("kill worker", "train"), Fault("repeated messages", "merge", "factors")),
        (
            Fault("kill SuperLink", "embed", "means"),
            Fault("kill SuperNode", "project", "project"),
            Fault("kill coordinator", "store"),
        ),
    ),
)


def full_plan(seed: int) -> Plan:
    """Each process is killed once in each phase. A round has at most one fault in a phase."""
    chance = random.Random(seed)
    free = set(product(range(_ROUNDS), PHASES)) - {(0, "compare")}
    wanted = [(kind, (phase,)) for kind, phase in product(KILLS, PHASES)]
    wanted += [(kind, phases) for kind, (count, phases) in _OTHERS.items() for _ in range(count)]
    placed = {}
    for kind, phases in wanted:
        round_, phase = chance.choice(sorted(slot for slot in free if slot[1] in phases))
        free.remove((round_, phase))
        placed[round_, phase] = _fault(kind, phase, round_, chance)
    rounds = (tuple(placed[n, phase] for phase in PHASES if (n, phase) in placed) for n in range(_ROUNDS))
    return Plan(("north", "south"), tuple(rounds))


def _fault(kind: str, phase: str, round_: int, chance: random.Random) -> Fault:
    message = chance.choice(MESSAGES[phase]) if phase in MESSAGES else None
    # Only the arriving site trains, and the first round has no other.
    may_hit_other = kind in KILLS[:2] and round_ > 0 and phase not in ("train", "merge")
    return Fault(kind, phase, message, at_arrival=not (may_hit_other and chance.random() < 0.5))
