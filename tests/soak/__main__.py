"""Mixes rude clients, overload and reloads with well-behaved clients that check every bit of their replies.

The time is split into rounds. After each, all clients leave, and the daemon's memory, descriptors and
mappings are measured at rest. Exits 1 on a wrong or lost reply, or if any of those grows.
other_mib is resident memory less the buffers, which limits.memory_bytes bounds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from harness import SANITIZER, Daemon, machine
from harness.bystander import client_descriptors
from soak import rude
from soak.answers import Answers
from soak.crowd import Crowd

MIB = 1 << 20
ROUND_S = 30
ROUNDS_TO_JUDGE_GROWTH = 4
SETTLE_S = 10
# What may be added between the first half's highest figure and the last one: a share, and an amount.
GROWTH_ALLOWED = {"other_mib": (0.05, 8), "device_mib": (0, 8), "mappings": (0.05, 16), "descriptors": (0, 0)}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="how long the clients run (180)")
    parser.add_argument("--rounds", type=int, help=f"by default one for each {ROUND_S} s, and at least 4")
    parser.add_argument(
        "--backend", choices=["cpu", "cuda"], default="cpu" if machine.why_no_cuda() else "cuda"
    )
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--min-rows", type=int, default=0, help="fail unless this many rows were checked")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the figures as JSON")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = max(ROUNDS_TO_JUDGE_GROWTH, round(args.seconds / ROUND_S))
    if not args.seconds > 0 or args.rounds < 1 or args.seed < 0:
        parser.error("--seconds and --rounds must be above 0, and --seed not below")
    return args


def learn_answers(daemon, answers):
    with daemon.connect() as wire:
        for name, weights in answers.weights.items():
            answers.learn(wire, name, weights)
        for variant, weights in enumerate(answers.variants):
            daemon.write_config(answers.config(variant))
            wire.call("reload")
            answers.learn(wire, "swapped", weights)
            rude.put(wire, weights).check()
            answers.learn(wire, "swapped", weights)
        wire.call("reload")


def measure(daemon, wire):
    stats, process = wire.call("stats"), Path("/proc", str(daemon.pid))
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "resident_mib": resident / MIB,
        "other_mib": (resident - stats["memory_bytes"]) / MIB,  # the pool keeps idle buffers a while
        "budget_mib": stats["memory_bytes"] / MIB,
        "device_mib": stats["device_memory_bytes"] / MIB,
        "mappings": len((process / "maps").read_text().splitlines()),
        "descriptors": len(os.listdir(process / "fd")),
        "client_descriptors": client_descriptors(daemon),  # a GPU's driver opens others when it likes
        "connections": stats["connections"],
        "region_bytes": stats["region_bytes"],
        "queued_rows": stats["queued_rows"],
    }


def left_behind(sample, baseline):
    names = ("client_descriptors", "budget_mib", "connections", "region_bytes", "queued_rows")
    return [
        f"{name} went from {baseline[name]} to {sample[name]}"
        for name in names
        if sample[name] > baseline[name]
    ]


def measure_at_rest(daemon, wire, baseline):
    deadline = time.monotonic() + SETTLE_S
    sample = measure(daemon, wire)
    while time.monotonic() < deadline:
        time.sleep(0.2)
        earlier, sample = sample, measure(daemon, wire)
        unmapping = sample["resident_mib"] < earlier["resident_mib"]  # which follows the budget's count
        if not left_behind(earlier, baseline) and not unmapping:
            break
    return sample


def run_round(crowd, wire, seed, seconds):
    """Returns the highest memory figures seen while the clients ran."""
    peaks = {"peak_resident_mib": 0, "peak_budget_mib": 0}
    crowd.start(seed, seconds)
    while crowd.busy():
        sample = measure(crowd.daemon, wire)
        peaks = {name: max(value, sample[name.removeprefix("peak_")]) for name, value in peaks.items()}
        time.sleep(0.1)
    return peaks


def growth(rounds):
    if len(rounds) < ROUNDS_TO_JUDGE_GROWTH or SANITIZER:  # a sanitizer keeps what was freed
        return
    for name, (share, amount) in GROWTH_ALLOWED.items():
        early = max(figures[name] for figures in rounds[: len(rounds) // 2])
        if rounds[-1][name] > early * (1 + share) + amount:
            yield f"{name} grew from {early:.0f} to {rounds[-1][name]:.0f}"


def faults(crowd, rounds, baseline, min_rows):
    totals = crowd.totals()
    yield from (f"{totals[name]} {name} replies" for name in ("wrong", "lost") if totals[name])
    yield from (f"the client {name} crashed" for name in crowd.crashed())
    yield from (f"no {name} row was checked" for name, rows in crowd.rows_by_client().items() if not rows)
    yield from left_behind(rounds[-1], baseline)
    yield from growth(rounds)
    if max(figures["peak_budget_mib"] for figures in rounds) * MIB > crowd.memory_bytes:
        yield "the daemon's buffers passed limits.memory_bytes"
    if totals["rows"] < min_rows:
        yield f"{totals['rows']} rows were checked, fewer than {min_rows}"


def soak(crowd, args):
    held = ("peak_resident_mib", "resident_mib", "other_mib", "device_mib", "mappings", "descriptors")
    columns = ("seconds", *crowd.totals(), *held)
    widths = {name: max(len(name), 11 if name in ("rows", "requests") else 0) for name in columns}
    print(*(name.rjust(width) for name, width in widths.items()), flush=True)
    rounds, began = [], time.monotonic()
    with crowd.daemon.connect() as wire:
        crowd.daemon.http("/health")  # so that whatever HTTP opens on first use is in the baseline
        baseline = measure(crowd.daemon, wire)
        while len(rounds) < args.rounds and not crowd.crashed():
            peaks = run_round(crowd, wire, [args.seed, len(rounds)], args.seconds / args.rounds)
            at_rest = measure_at_rest(crowd.daemon, wire, baseline)
            rounds.append({"seconds": time.monotonic() - began, **crowd.totals(), **peaks, **at_rest})
            print(*(f"{rounds[-1][name]:{width},.0f}" for name, width in widths.items()), flush=True)
    found = list(faults(crowd, rounds, baseline, args.min_rows))
    return {
        "seed": args.seed,
        "backend": args.backend,
        "rounds": rounds,
        "rows": crowd.rows_by_client(),
        "faults": found,
    }


def main():
    args = parse_arguments()
    print(f"{args.seconds:g} s on the {args.backend} backend, seed {args.seed}")
    memory_bytes = (1024 if args.backend == "cuda" else 48) * MIB
    options = {"limits.memory_bytes": memory_bytes, "limits.region_bytes": memory_bytes * 3 // 4}
    options |= {"limits.stall_ms": rude.STALL_MS, "http.infer": True}
    if SANITIZER == "thread":  # rude clients aim several results at the same bytes of their own regions
        options["cpu.threads"] = 1
    with tempfile.TemporaryDirectory(prefix="matmuld-soak-") as folder:
        answers = Answers(args.backend, Path(folder))
        with Daemon(answers.config(0), backend=args.backend, options=options, http=True) as daemon:
            learn_answers(daemon, answers)
            report = soak(Crowd(daemon, answers, memory_bytes), args)
    if args.report:
        args.report.write_text(json.dumps(report, indent=1) + "\n")
    print("rows checked:", ", ".join(f"{name} {rows:,}" for name, rows in report["rows"].items()))
    print(
        f"FAILED: {'; '.join(report['faults'])}"
        if report["faults"]
        else "passed: no wrong bit and no lost reply"
    )
    return bool(report["faults"])


sys.exit(main())
