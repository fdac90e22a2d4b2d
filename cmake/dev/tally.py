"""Adds up pytest's JUnit reports into one line. A unit test program counts as the cases that it ran."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def count(case: ElementTree.Element) -> Counter[str]:
    if case.find("failure") is not None or case.find("error") is not None:
        return Counter(failed=1)
    if case.find("skipped") is not None:
        return Counter(skipped=1)
    properties = {item.attrib["name"]: item.attrib["value"] for item in case.iter("property")}
    return Counter(passed=int(properties.get("passed", 1)), skipped=int(properties.get("skipped", 0)))


def main() -> None:
    total: Counter[str] = Counter()
    for report in map(Path, sys.argv[1:]):
        if not report.exists():
            total["failed"] += 1
            continue
        for case in ElementTree.parse(report).iter("testcase"):
            total += count(case)
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")


if __name__ == "__main__":
    main()
