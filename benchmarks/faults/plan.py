"""Which fault strikes in which phase of which round."""

import random
from dataclasses import dataclass, replace
from itertools import product

SITES = ("north", "south")
LABELS = ("smooth", "grainy", "rough")

# A phase's question and its answer, as they are named on the wire. The other two phases are seen on disk.
MESSAGES = {
    "summarise": ("summarise", "summary"),
    "compare": ("compare", "comparison"),
    "merge": ("factors",),
    "summarise again": ("summarise", "summary"),
    "compare again": ("compare", "comparison"),
    "calibrate": ("calibrate", "curve"),
    "cover": ("cover", "curve"),
    "score": ("score", "scores"),
}
PHASES = (*list(MESSAGES)[:2], "train", *list(MESSAGES)[2:], "store")
KILLS = ("kill worker", "kill SuperLink", "kill coordinator")
# How many of each, and in which phases. In this order there is always a free place for the next.
_OTHERS = {
    "full disk at site": (2, PHASES[:3]),
    "repeated messages": (8, tuple(MESSAGES)),
    "late message": (2, tuple(MESSAGES)),
    "full disk at coordinator": (2, PHASES[:-1]),
    "network cut": (1, PHASES[:-1]),
}
_ROUNDS = 6
_DATABASE_CUTS = 8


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
            Fault("kill SuperLink", "summarise", "summary"),
            Fault("dropped connection", "calibrate", "calibrate"),
            Fault("kill coordinator", "store"),
        ),
    ),
)


def phase_at(step: str, before: str) -> str:
    """The phase that a message belongs to, given the phase of the one `before`."""
    has_trained = PHASES.index(before) > PHASES.index("train")
    if step in ("summarise", "compare"):
        return f"{step} again" if has_trained else step
    return "merge" if step == "factors" else step if step in PHASES else before


def full_plan(seed: int, count: int, on_postgres: bool = False) -> Plan:
    """Each process is killed once in each phase, and dropped connections make up the `count`.

    A dropped message is sent again, so it can meet the next fault. Otherwise a round has at most one in a phase.
    """
    chance = random.Random(seed)
    slots = sorted(set(product(range(_ROUNDS), PHASES)) - {(0, "compare")})
    wanted = [(kind, (phase,)) for kind, phase in product(KILLS, PHASES)]
    wanted += [(kind, phases) for kind, (times, phases) in _OTHERS.items() for _ in range(times)]
    wanted += [("database connections cut", PHASES)] * (_DATABASE_CUTS if on_postgres else 0)
    placed: dict[tuple[int, str], list[Fault]] = {}
    for kind, phases in wanted:
        round_, phase = chance.choice([slot for slot in slots if slot[1] in phases and slot not in placed])
        placed[round_, phase] = [_fault(kind, phase, round_, chance)]
    for _ in range(count - len(wanted)):
        round_, phase = chance.choice([slot for slot in slots if slot[1] in MESSAGES])
        faults = placed.setdefault((round_, phase), [])
        like = faults[0] if faults else _fault("", phase, round_, chance)
        faults.insert(0, replace(like, kind="dropped connection"))
    rounds = [[fault for phase in PHASES for fault in placed.get((number, phase), ())] for number in range(_ROUNDS)]
    return Plan(SITES, tuple(map(tuple, rounds)))


def _fault(kind: str, phase: str, round_: int, chance: random.Random) -> Fault:
    message = chance.choice(MESSAGES[phase]) if phase in MESSAGES else None
    # Only the arriving site trains, and the first round has no other.
    may_hit_other = kind == "kill worker" and round_ > 0 and phase not in ("train", "merge")
    return Fault(kind, phase, message, at_arrival=not (may_hit_other and chance.random() < 0.5))
