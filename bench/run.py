"""Measures matmuld beside its baselines, and holds each figure to its target.

Writes results.json, latency.svg, summary.txt and the daemon's log. Exits 1 if a section failed; a missed
target is reported, and is no failure. Programs come from $MATMULD_BUILD/bin, by default build/bin.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from suite import chart, gpu, scale
from suite.figures import series_text, table_text
from suite.programs import BUILD
from suite.sections import SECTIONS, Outcome, Section, run_section
from suite.session import Session


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {section.name:15} {section.group:8} {section.summary}" for section in SECTIONS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections and their groups:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="sections or groups; by default all")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="leave one out")
    parser.add_argument(
        "--backend", choices=["cuda", "cpu"], help="cpu uses small sizes and no GPU baselines"
    )
    parser.add_argument("--out", type=Path, default=BUILD / "bench-results", help="the folder for the files")
    parser.add_argument("--longer", type=float, default=1, metavar="FACTOR", help="measure this much longer")
    parser.add_argument(
        "--chart", type=Path, metavar="JSON", help="only draw latency.svg from earlier results"
    )
    args = parser.parse_args()
    known = {name for section in SECTIONS for name in (section.name, section.group)}
    if unknown := sorted({*args.names, *args.skip} - known):
        parser.error(f"no section or group is called {', '.join(unknown)}; --help lists them")
    if not 0.1 <= args.longer <= 1000:
        parser.error(f"--longer takes a factor from 0.1 to 1000, got {args.longer:g}")
    return args


def chosen_sections(args: argparse.Namespace) -> list[Section]:
    def named(section: Section, names: list[str]) -> bool:
        return section.name in names or section.group in names

    return [s for s in SECTIONS if (not args.names or named(s, args.names)) and not named(s, args.skip)]


def chosen_scale(args: argparse.Namespace) -> scale.Scale:
    if args.backend is None and not gpu.present():
        print("There is no GPU here: using the CPU backend, with small sizes and no GPU baselines.")
        args.backend = "cpu"
    sizes = scale.CPU if args.backend == "cpu" else scale.GPU
    return dataclasses.replace(sizes, time_factor=sizes.time_factor * args.longer)


def results_of(session: Session, outcomes: list[Outcome]) -> dict[str, Any]:
    return {
        "device": session.info.get("device", session.scale.backend),
        "reference": session.scale.reference,
        "cores": len(os.sched_getaffinity(0)),
        "info": session.info,
        "sections": [{**vars(o), "figures": [figure.to_json() for figure in o.figures]} for o in outcomes],
        "series": {name: [figure.to_json() for figure in series] for name, series in session.series.items()},
        "raw": session.raw,
    }


def summary_of(session: Session, outcomes: list[Outcome]) -> str:
    parts = [
        f"{name}, us (ours/baseline=ratio):\n{series_text(series)}" for name, series in session.series.items()
    ]
    parts += [f"{o.name} {o.status.upper()}: {o.reason}" for o in outcomes if o.reason]
    figures = [figure for outcome in outcomes for figure in outcome.figures]
    if figures:
        parts.append(table_text(figures))
    verdicts = [figure.verdict for figure in figures]
    failed = [outcome.name for outcome in outcomes if outcome.status == "failed"]
    parts.append(
        f"{session.info.get('device', session.scale.backend)}: {verdicts.count('met')} targets met, "
        f"{verdicts.count('MISSED')} missed; failed sections: {', '.join(failed) or 'none'}; "
        f"{sum(outcome.seconds for outcome in outcomes):.0f} s"
    )
    return "\n".join(parts) + "\n"


def write_chart(results: dict[str, Any], out: Path) -> bool:
    svg = chart.draw(results)
    if svg is not None:
        (out / "latency.svg").write_text(svg, encoding="utf-8")
    return svg is not None


def save(session: Session, outcomes: list[Outcome], out: Path) -> None:
    results = results_of(session, outcomes)
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (out / "summary.txt").write_text(summary_of(session, outcomes))
    write_chart(results, out)


def main() -> int | str:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.chart is not None:
        drawn = write_chart(json.loads(args.chart.read_text()), args.out)
        return 0 if drawn else f"{args.chart} holds no latencies by height; run the section heights"

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    session = Session(chosen_scale(args), args.out)
    session.log.write_text("")
    outcomes: list[Outcome] = []
    try:
        for section in chosen_sections(args):
            outcomes.append(run_section(section, session, patience=max(1, args.longer)))
            print(f"{section.name}: {outcomes[-1].status} in {outcomes[-1].seconds:.1f} s", flush=True)
            save(session, outcomes, args.out)  # so that a run that is cut short leaves what it has
    except KeyboardInterrupt:
        outcomes.append(Outcome("the run", "failed", "interrupted"))
    finally:
        session.stop()
    print(f"\nThe files are in {args.out}.\n{summary_of(session, outcomes)}", end="")
    return int(any(outcome.status == "failed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
