"""python -m benchmarks.faults [--seed N] [--faults N] [--postgres URL] [--short] [--drills NAME...] [--cancels N]"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults.consortium import NotSurvived
from benchmarks.faults.drills import DRILLS, Drills
from benchmarks.faults.plan import SHORT, SITES, Plan, full_plan
from benchmarks.faults.run import consortium_for, survive, time_cancels


def main() -> None:
    options = _options()
    plan, drills = _chosen(options)
    root = Path(tempfile.mkdtemp(prefix="wardround-faults-"))
    started = time.monotonic()

    def report(news: str) -> None:
        print(f"{time.monotonic() - started:5.0f} s  {news}", flush=True)

    report(f"The state and the logs are in {root}")
    kinds = Counter(fault.kind for fault in plan.faults) + Counter(drills)
    try:
        with consortium_for(plan, root, options.postgres) as consortium:
            for policy in plan.studies:
                outcome = survive(consortium, plan, policy, report)
                report(f"The final weights are {outcome.weights_sha256}.")
                report(f"Rounds started again after a site's full disk: {len(outcome.refused)}.")
                for step in outcome.resumed_at:
                    report(f"A killed training resumed at step {step}.")
            if plan.studies:
                for seconds in time_cancels(consortium, options.cancels, options.seed):
                    report(f"A cancel stopped the site's training in {seconds:.1f} s.")
            if drills:
                drilled = Drills(consortium)
                for name in drills:
                    report(f"Drill {name}: {DRILLS[name](drilled)}.")
            consortium.command("audit", "verify")
    except NotSurvived as error:
        sys.exit(f"Not survived. {error}")
    report(f"Survived {kinds.total()} faults: {', '.join(f'{kind} ({count})' for kind, count in kinds.most_common())}.")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Break a study of real processes, and check that nothing is lost.")
    parser.add_argument("--seed", type=int, default=0, help="decides the round and the message of each fault")
    parser.add_argument("--faults", type=int, default=100, help="at least this many; dropped connections fill it up")
    parser.add_argument("--postgres", metavar="URL", help="a server on which databases may be made; else SQLite")
    parser.add_argument("--short", action="store_true", help="only the five faults that the tests run")
    parser.add_argument("--drills", nargs="+", choices=DRILLS, help="only these drills")
    parser.add_argument("--cancels", type=int, default=5, help="how many cancels to time afterwards")
    return parser.parse_args()


def _chosen(options: argparse.Namespace) -> tuple[Plan, list[str]]:
    if options.drills:
        return Plan(SITES, {}), [name for name in DRILLS if name in options.drills]
    if options.short:
        return SHORT, []
    return full_plan(options.seed, options.faults - len(DRILLS), bool(options.postgres)), list(DRILLS)


if __name__ == "__main__":
    main()
