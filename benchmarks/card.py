"""Run the CUDA tests, then measure every H100 target beside its peer, in under nine minutes.

Each stage is a process with a time limit: its own budget, and whatever earlier stages left unused. The status is 1 if a
stage fails, crashes or runs out of time. A missed target is reported, and is not a failure.
"""

# This process never imports torch, so that it holds nothing on the card and outlives any fault there.

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import programs
from benchmarks.processes import PASSED, run_until, started

ROOT = Path(__file__).parents[1]


class Stage(NamedTuple):
    function: str
    """As module:name. It is called with the device and whether to use small sizes."""
    seconds: float


STAGES = {  # the most important first
    "tests": Stage("benchmarks.cuda_tests:run", 140),
    "networks": Stage("benchmarks.networks:targets", 110),
    "losses": Stage("benchmarks.loss_family:floor_targets", 25),
    "cross_entropy": Stage("benchmarks.loss_family:cross_entropy_targets", 20),
    "small_losses": Stage("benchmarks.loss_family:overhead_targets", 20),
    "halfplanes": Stage("benchmarks.shattering:halfplanes_target", 20),
    "gp": Stage("benchmarks.gp_regression:evidence_target", 20),
    "large_gp": Stage("benchmarks.gp_regression:size_target", 40),
    "vc_dimension": Stage("benchmarks.shattering:dimension_target", 30),
    "thresholds": Stage("benchmarks.shattering:thresholds_target", 40),
    # After "thresholds", whose peer has then ended and leaves every core to scikit-learn.
    "laplace": Stage("benchmarks.gp_classification:evidence_target", 40),
    "many_rows": Stage("benchmarks.gp_many_rows:card_target", 50),
    "uniform_gap": Stage("benchmarks.uniform_gap:targets", 20),
}

# The peer of "thresholds" takes minutes of one core, so it runs beside the stages before its own, but for these.
UNDISTURBED = {"tests", "networks"}
THRESHOLD_PEER_SECONDS = 200
THRESHOLD_REPORT_SECONDS = 5  # for the stage to give our figure after its peer has run out of time


class Result(NamedTuple):
    name: str
    outcome: str
    seconds: float
    verdicts: list[str]

    def headline(self) -> str:
        return f"{self.name}: {self.outcome} after {self.seconds:.0f} s"


def run_stage(name: str, args: argparse.Namespace, deadline: float, arguments=(), stdin=subprocess.DEVNULL) -> Result:
    start = time.monotonic()
    print(f"\n## {name}, within {deadline - start:.0f} s\n", flush=True)
    command = [sys.executable, "-u", "-X", "faulthandler", "-m", "benchmarks.stage"]
    command += [STAGES[name].function, args.device, "small" if args.small else "full", *arguments]
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as verdicts:
        environment = os.environ | {"CARD_VERDICTS": verdicts.name}
        if args.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""  # the tests take any card that they see
        outcome = run_until(deadline, command, stdin=stdin, env=environment, cwd=ROOT)
        result = Result(name, outcome, time.monotonic() - start, verdicts.read().splitlines())
    print(f"\n{result.headline()}", flush=True)
    return result


def run_stages(args: argparse.Namespace, scratch: Path) -> list[Result]:
    deadline = time.monotonic()
    threshold_program = None
    vc_program = None
    if args.baselines and "thresholds" in args.names:
        threshold_program = programs.build(args.baselines / programs.THRESHOLD_SOURCE, scratch)
    if args.baselines and "vc_dimension" in args.names:
        vc_program = programs.build(args.baselines / programs.VC_SOURCE, scratch)

    results = []
    peer = None
    with ExitStack() as background:
        for name in args.names:
            deadline += STAGES[name].seconds * args.stretch
            if threshold_program and peer is None and name not in UNDISTURBED:
                limit = THRESHOLD_PEER_SECONDS * args.stretch
                command = ["timeout", str(limit), threshold_program, str(programs.threshold_variables(args.small))]
                peer = background.enter_context(started(command, stdout=subprocess.PIPE))
                peer_deadline = time.monotonic() + limit

            if name == "thresholds" and peer:
                deadline = max(deadline, peer_deadline + THRESHOLD_REPORT_SECONDS)
                result = run_stage(name, args, deadline, ["/dev/stdin"], peer.stdout)
                background.close()  # if the stage has failed, its peer is still running
            elif name == "vc_dimension" and vc_program:
                result = run_stage(name, args, deadline, [vc_program])
            else:
                result = run_stage(name, args, deadline)
            results.append(result)
    return results


def print_summary(results: list[Result], seconds: float, small: bool) -> None:
    print("\n## Summary\n")
    for result in results:
        print(result.headline())
        for verdict in result.verdicts:
            print(f"    {verdict}")
    passes = sum(result.outcome == PASSED for result in results)
    print(f"\n{passes} of {len(results)} stages passed in {seconds:.0f} s.")
    if small:
        print("This was a rehearsal at small sizes: its figures say nothing of the targets.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=".ci/card", description=__doc__)
    budgets = ", ".join(f"{name} ({stage.seconds} s)" for name, stage in STAGES.items())
    parser.add_argument("names", nargs="*", metavar="stage", help=f"any of {budgets} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu implies --small")
    parser.add_argument("--small", action="store_true", help="rehearse at small sizes")
    parser.add_argument("--stretch", type=float, default=1, metavar="factor", help="multiply every budget by this")
    parser.add_argument(
        "--baselines",
        type=Path,
        metavar="folder",
        help=f"holds {programs.THRESHOLD_SOURCE} and {programs.VC_SOURCE}, which benchmarks/programs.py describes",
    )
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(STAGES):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}; choose from {', '.join(STAGES)}")
    if not args.stretch > 0:
        parser.error(f"--stretch must be positive, got {args.stretch}")
    if args.baselines and not args.baselines.is_dir():
        parser.error(f"--baselines must be a folder, got {args.baselines}")
    args.names = [name for name in STAGES if name in args.names or not args.names]
    args.small |= args.device == "cpu"
    return args


def main() -> None:
    # Either signal then ends the stage in progress too. A shell's background jobs would otherwise inherit, and pass on
    # to the stages, an order to ignore SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    args = parse_arguments()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        results = run_stages(args, Path(scratch))
    print_summary(results, time.monotonic() - start, args.small)
    sys.exit(any(result.outcome != PASSED for result in results))


if __name__ == "__main__":
    main()
