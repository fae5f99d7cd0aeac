"""Trains the default agents over several seeds, and checks their scores against the targets.

A seed's score is the final policy's mean return on new episodes, unless its target says otherwise.
Finished runs in the output folder are reused, so an interrupted command can be repeated.
"""

import argparse
import json
import shutil
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ringrl.bench.figures import require_matplotlib
from ringrl.core.errors import RingrlError
from ringrl.core.system import machine
from ringrl.core.system.files import write_atomically
from ringrl.storage.history import read_history
from ringrl.storage.metrics_file import read_lines
from ringrl.storage.run_folder import METRICS, SUMMARY
from tools.learning.commands import ringrl
from tools.learning.curves import Curve, draw_curves
from tools.learning.known_answers import QUESTIONS, format_answers, is_right
from tools.learning.race import RACES, format_races
from tools.learning.targets import LEAST_MEANS, TARGETS, Target

_EPISODES, _EPISODES_FOR_A_SUCCESS_RATE = 30, 100
_KNOWN_SEEDS = 3
_SCORE = "score.json"
_making_data = threading.Lock()


def run_seed(target: Target, seed: int, out: Path) -> Curve:
    folder = out / target.name / str(seed)
    if not (folder / _SCORE).exists():
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run would differ from a fresh one
        flags = {"algo": target.algo, "seed": seed, "run-dir": folder}
        if target.data:
            with _making_data:
                flags[target.data[0]] = target.data[1](out)
        flags["updates" if "dataset" in flags else "steps"] = target.steps
        ringrl("train", *target.flags, *(f"--{key}={value}" for key, value in flags.items()))
        write_atomically(folder / _SCORE, score_json(target, folder).encode())
    result = json.loads((folder / _SCORE).read_text())
    score = result["episode_info"][target.info] if target.info else result["mean_return"]
    print(f"{target.name}, seed {seed}: {score:.2f}", file=sys.stderr)
    points = [
        (line["env_steps"], line["elapsed_s"], line["mean_return"])
        for line in read_lines(folder / METRICS)
    ]
    return Curve(points, score)


def score_json(target: Target, folder: Path) -> str:
    """Scores a run. The JSON has `mean_return`, and `episode_info` if the target needs it."""
    if target.last_steps:
        episodes = read_history(folder, "episodes")
        ends = zip(episodes["env_steps"], episodes["return"], strict=True)
        last = [score for step, score in ends if step > target.steps - target.last_steps]
        return json.dumps({"mean_return": statistics.fmean(last)})
    if not target.policy:
        return (folder / SUMMARY).read_text()
    count = _EPISODES_FOR_A_SUCCESS_RATE if target.info else _EPISODES
    return ringrl("eval", folder, f"--policy={target.policy}", "--episodes", count, "--json")


def is_met(target: Target, curves: list[Curve]) -> bool:
    return target.least is None or statistics.median(c.score for c in curves) >= target.least


def mean_is_met(group: str, results: dict[Target, list[Curve]]) -> bool:
    """Prints and checks a group's mean, if all of its tasks were run."""
    targets = [target for target in results if target.group == group]
    if len(targets) < sum(target.group == group for target in TARGETS):
        return True
    mean = statistics.fmean(statistics.median(c.score for c in results[t]) for t in targets)
    print(f"{group} has a mean of {mean:,.0f}, and a target of {LEAST_MEANS[group]:,}.")
    return mean >= LEAST_MEANS[group]


def format_table(results: dict[Target, list[Curve]]) -> str:
    head = "| Agent | Environment | Steps | Target | Median | Each seed | Minutes |"
    rows = [head, "|---" * 7 + "|"]
    for target, curves in results.items():
        scores = [curve.score for curve in curves]
        digits = 2 if max(map(abs, scores)) <= 10 else 1
        median = f"{statistics.median(scores):,.{digits}f}"
        median += "" if is_met(target, curves) else ", missed"
        each = "; ".join(f"{score:,.{digits}f}" for score in scores)
        minutes = statistics.median(curve.points[-1][1] for curve in curves) / 60
        agent = ", ".join(filter(None, [target.algo, target.variant]))
        least = "" if target.least is None else f"{target.least:,g}"
        cells = agent, target.task, f"{target.steps:,}", least, median, each, f"{minutes:.1f}"
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def report(results: dict[Target, list[Curve]], out: Path) -> None:
    for group in dict.fromkeys(target.group for target in results):
        own = {target: curves for target, curves in results.items() if target.group == group}
        panels = {
            (f"{t.task}\n{t.algo} {t.variant}", None if t.info else t.least): curves
            for t, curves in own.items()
        }
        draw_curves(panels, out / f"{group}.png")
        print(f"{format_table(own)}\nIts curves are in {out / group}.png\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make marks", description=__doc__)
    parser.add_argument("only", nargs="*", help="words in a target's name, such as mujoco or Pong")
    parser.add_argument("--out", type=Path, default=Path("runs/marks"))
    parser.add_argument("--jobs", type=int, default=machine.available_cores(), help="parallel runs")
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="the most seeds per target")
    arguments = parser.parse_args()
    names = [question.name for question in QUESTIONS] + [target.name for target in TARGETS]
    names += [race.name for race in RACES]
    chosen = {name for name in names if any(word in name for word in arguments.only or [""])}
    if not chosen or min(arguments.jobs, arguments.seeds) < 1:
        parser.error("\n".join(["give --jobs and --seeds of 1 or more, and words from", *names]))
    targets = [t._replace(seeds=min(t.seeds, arguments.seeds)) for t in TARGETS if t.name in chosen]
    known_seeds = range(min(_KNOWN_SEEDS, arguments.seeds))
    require_matplotlib()

    arguments.out.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        runs = {
            m: [pool.submit(run_seed, m, s, arguments.out) for s in range(m.seeds)] for m in targets
        }
        asked = {
            question: [pool.submit(question.answer, seed, arguments.out) for seed in known_seeds]
            for question in QUESTIONS
            if question.name in chosen
        }
        answers = {question: [run.result() for run in each] for question, each in asked.items()}
        results = {target: [run.result() for run in each] for target, each in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    report(results, arguments.out)
    if answers:
        print(format_answers(answers))
    races = {race: race.run(arguments.out) for race in RACES if race.name in chosen}
    if races:
        print(format_races(races))
    passed = all(is_met(*result) for result in results.items())
    for group in LEAST_MEANS:
        passed &= mean_is_met(group, results)
    passed &= all(map(is_right, answers.values()))
    return 0 if passed and all(race.is_won(*pair) for race, pair in races.items()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RingrlError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
