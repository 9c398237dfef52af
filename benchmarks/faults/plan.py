"""Which fault strikes in which phase of which round."""

import random
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

SITES = ("north", "south")
LABELS = ("smooth", "grainy", "rough")

# A phase's question and its answer, as they are named on the wire. The other two phases are seen on disk.
MESSAGES = {
    "summarise": ("summarise", "summary"),
    "project": ("project", "projection"),
    "compare": ("compare", "comparison"),
    "merge": ("factors",),
    "summarise again": ("summarise", "summary"),
    "compare again": ("compare", "comparison"),
    "calibrate": ("calibrate", "curve"),
    "cover": ("cover", "curve"),
    "score": ("score", "scores"),
}
PHASES = (*list(MESSAGES)[:3], "train", *list(MESSAGES)[3:], "store")
# A study is named after its sites' policy, and each lacks some phases.
_SKIPPED = {"trusting": ("project",), "standard": ("train", "merge", "summarise again", "compare again")}
KILLS = ("kill worker", "kill SuperLink", "kill coordinator")
# How many of each, and in which phases. In this order there is always a free place for the next.
_OTHERS = {
    "full disk at site": (2, PHASES[:4]),
    "repeated messages": (8, tuple(MESSAGES)),
    "late message": (2, tuple(MESSAGES)),
    "full disk at coordinator": (2, PHASES[:-1]),
    "network cut": (1, PHASES[:-1]),
}
_ROUNDS = 4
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
    """`studies` has the faults of each round, by the study's policy. The sites bring one domain a round, in turn."""

    sites: tuple[str, ...]
    studies: dict[str, tuple[tuple[Fault, ...], ...]]

    @property
    def faults(self) -> list[Fault]:
        return [fault for rounds in self.studies.values() for faults in rounds for fault in faults]


SHORT = Plan(
    sites=("north",),
    studies={
        "trusting": ((Fault("kill worker", "train"), Fault("repeated messages", "merge", "factors")),),
        "standard": (
            (),
            (
                Fault("kill SuperLink", "summarise", "summary"),
                Fault("dropped connection", "project", "projection"),
                Fault("kill coordinator", "store"),
            ),
        ),
    },
)


def phase_at(step: str, before: str) -> str:
    """The phase that a message belongs to, given the phase of the one `before`."""
    # Factors that are sent a second time may not show, since Flower skips content that it already holds.
    has_trained = PHASES.index(before) >= PHASES.index("train")
    if step in ("summarise", "compare"):
        return f"{step} again" if has_trained else step
    return "merge" if step == "factors" else step if step in PHASES else before


def full_plan(seed: int, count: int, on_postgres: bool = False) -> Plan:
    """Each process is killed once in each phase, and dropped connections make up the `count`.

    A dropped message is sent again, so it can meet the next fault. Otherwise a round has at most one in a phase.
    """
    chance = random.Random(seed)
    slots = [
        _Slot(policy, round_, phase)
        for policy, round_, phase in product(_SKIPPED, range(_ROUNDS), PHASES)
        if phase not in _SKIPPED[policy] and (round_, phase) != (0, "compare")
    ]
    wanted = [(kind, (phase,)) for kind, phase in product(KILLS, PHASES)]
    wanted += [(kind, phases) for kind, (times, phases) in _OTHERS.items() for _ in range(times)]
    wanted += [("database connections cut", PHASES)] * (_DATABASE_CUTS if on_postgres else 0)
    placed: dict[_Slot, list[Fault]] = {slot: [] for slot in slots}
    for kind, phases in wanted:
        slot = chance.choice([slot for slot in slots if slot.phase in phases and not placed[slot]])
        placed[slot].append(_fault(kind, slot, chance))
    for _ in range(count - len(wanted)):
        slot = chance.choice([slot for slot in slots if slot.phase in MESSAGES])
        like = placed[slot][0] if placed[slot] else _fault("", slot, chance)
        placed[slot].insert(0, replace(like, kind="dropped connection"))

    def faults_of(policy: str, round_: int) -> tuple[Fault, ...]:
        return tuple(fault for phase in PHASES for fault in placed.get(_Slot(policy, round_, phase), ()))

    return Plan(SITES, {policy: tuple(faults_of(policy, round_) for round_ in range(_ROUNDS)) for policy in _SKIPPED})


class _Slot(NamedTuple):
    policy: str
    round_: int
    phase: str


def _fault(kind: str, slot: _Slot, chance: random.Random) -> Fault:
    message = chance.choice(MESSAGES[slot.phase]) if slot.phase in MESSAGES else None
    # Only the arriving site projects and trains, and the first round has no other.
    may_hit_other = kind == "kill worker" and slot.round_ > 0 and slot.phase not in ("project", "train", "merge")
    return Fault(kind, slot.phase, message, at_arrival=not (may_hit_other and chance.random() < 0.5))
