"""python -m benchmarks.faults [--seed N] [--short] [--cancels N]"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults.consortium import NotSurvived
from benchmarks.faults.plan import SHORT, full_plan
from benchmarks.faults.run import consortium_for, survive, time_cancels


def main() -> None:
    parser = argparse.ArgumentParser(description="Break a study of real processes, and check that nothing is lost.")
    parser.add_argument("--seed", type=int, default=0, help="decides the round and the message of each fault")
    parser.add_argument("--short", action="store_true", help="the five faults that the tests run")
    parser.add_argument("--cancels", type=int, default=5, help="how many cancels to time afterwards")
    options = parser.parse_args()
    plan = SHORT if options.short else full_plan(options.seed)
    root, started = Path(tempfile.mkdtemp(prefix="wardround-faults-")), time.monotonic()

    def report(news: str) -> None:
        print(f"{time.monotonic() - started:5.0f} s  {news}", flush=True)

    report(f"The state and the logs are in {root}")
    try:
        with consortium_for(plan, root) as consortium:
            outcome = survive(consortium, plan, report)
            report(f"Survived {sum(map(len, plan.rounds))} faults. The final weights are {outcome.weights_sha256}.")
            report(f"Rounds started again after a site's full disk: {len(outcome.refused)}.")
            report(f"A killed training resumed at step {', '.join(map(str, outcome.resumed_at))}.")
            for seconds in time_cancels(consortium, options.cancels, options.seed):
                report(f"A cancel stopped the site's training in {seconds:.1f} s.")
    except NotSurvived as error:
        sys.exit(f"Not survived. {error}")


if __name__ == "__main__":
    main()
