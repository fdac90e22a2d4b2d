"""Adds up pytest's JUnit reports: why tests were skipped, which failed, and last the totals.

A unit test program counts as the cases that it ran.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


class Tally:
    def __init__(self) -> None:
        self.passed = 0
        self.failures: list[str] = []
        self.skips: Counter[str] = Counter()

    def add_case(self, case: ElementTree.Element, build: str) -> None:
        name = case.get("name")
        if case.find("failure") is not None or case.find("error") is not None:
            self.failures.append(f"{case.get('file')}::{name} ({build})")
        elif (skipped := case.find("skipped")) is not None:
            # A whole module's reason is only in the text, as "(file, line, 'Skipped: reason')".
            whole_module = re.search(r"Skipped: (.*).\)$", skipped.text or "")
            self.skips[whole_module[1] if whole_module else skipped.get("message", "")] += 1
        else:
            cases = {item.attrib["name"]: item.attrib["value"] for item in case.iter("property")}
            self.passed += int(cases.get("passed", 1))
            self.skips[f"{name} cannot run some cases on this machine"] += int(cases.get("skipped", 0))

    def add_report(self, report: Path) -> None:
        if not report.exists():
            self.failures.append(f"pytest left no {report}")
            return
        for case in ElementTree.parse(report).iter("testcase"):
            self.add_case(case, report.stem)


def main() -> None:
    tally = Tally()
    for report in sys.argv[1:]:
        tally.add_report(Path(report))
    for reason, count in (+tally.skips).most_common():
        print(f"skipped {count}: {reason}")
    for failure in tally.failures:
        print(f"failed: {failure}")
    print(f"{tally.passed} passed, {len(tally.failures)} failed, {tally.skips.total()} skipped")


if __name__ == "__main__":
    main()
