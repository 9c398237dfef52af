"""The options that the benchmarks of a simulated study share. With one `--state`, they embed each case once."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from wardround.protocol.replies import PolicyName
from wardround_client.consent.policy import Policy

REPEATS = 10


def add_state(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--study", type=Path, help="default: study.toml in the data folder")
    parser.add_argument(
        "--state", type=lambda text: Path(text).absolute(), default=".wardround/benchmarks", help="keeps the caches"
    )


def add_design(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="one subfolder per site, each with test rows")
    add_state(parser)
    parser.add_argument("--folds", type=_at_least(2), help="test every patient in turn, in place of the test rows")
    parser.add_argument("--repeats", type=_at_least(1), default=REPEATS, help="runs with fresh noise and folds")
    parser.add_argument("--attacks", type=_at_least(2), help="the most repeats of the membership test")
    parser.add_argument("--plot", type=Path, help="write a plot to this picture")
    parser.add_argument("--json", action="store_true")


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", choices=get_args(PolicyName), default=Policy().level)
    parser.add_argument("--epsilon", type=float, help="differential privacy at every site")


def policy_name(policy: Policy) -> str:
    return f"epsilon {policy.epsilon:g}" if policy.epsilon else policy.level


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"it must be {least} or more")
        return int(text)

    return count
