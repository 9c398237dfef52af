"""Times wardround and its peers in turn, in one run. Use a Linux machine that is doing nothing else."""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.tables import table
from benchmarks.timing import federation, growth, serving, training, volumes
from benchmarks.timing.bench import Bench

MEASURES = {
    "train-step": training.train_step,
    "round": training.round_time,
    "upload": training.upload,
    "latency": serving.latency,
    "throughput": serving.throughput,
    "sites": serving.sites,
    "volume": volumes.volume,
    "overhead": federation.overhead,
    "growth": growth.growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the skin set, or a folder that holds it; default: made-up pictures")
    parser.add_argument("--only", choices=MEASURES, action="append", help="may be repeated")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    with TemporaryDirectory() as scratch:
        bench = Bench(options.data, Path(scratch))
        for name in options.only or MEASURES:
            results[name] = MEASURES[name](bench)
            print(name, json.dumps(results[name]), file=sys.stderr)
    rows = (
        [name, f"{figures['ratio']:.2f}", ", ".join(f"{key} {value:.4g}" for key, value in list(figures.items())[1:])]
        for name, figures in results.items()
    )
    print(json.dumps(results, indent=2) if options.json else table(["Name", "Ratio", "Figures"], rows))


if __name__ == "__main__":
    main()
