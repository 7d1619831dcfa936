"""`ede conformance`: runs the suite, and prints every failure and a count for each adapter."""

from collections import Counter

import ede_conformance
from ede_cli.reporting.terminal import format_table, open_progress_bar, print_json, print_stdout
from ede_cli.scoring import announce_compilation

_STATUSES = ("passed", "failed", "skipped")


def check_conformance(names: list[str], as_json: bool) -> int:
    results: list[ede_conformance.Result] = []
    with announce_compilation(), open_progress_bar() as report_progress:
        for result in ede_conformance.run(names):
            report_progress(f"{result.adapter} {result.sample}", len(results), None)
            results.append(result)
    failures = [result for result in results if result.status == "failed"]
    if as_json:
        print_json({"passed": not failures, "results": results})
    else:
        counts: Counter[tuple[str, str]] = Counter((result.adapter, result.status) for result in results)
        adapters = dict.fromkeys(result.adapter for result in results)
        # Print adapter-level skips too: they mean that the adapter was not checked at all.
        for result in [*(r for r in results if r.status == "skipped" and not r.sample), *failures]:
            print_stdout(f"{result}\n")
        rows = [(name, *(f"{counts[name, status]:,}" for status in _STATUSES)) for name in adapters]
        print_stdout(format_table([("Adapter", *map(str.capitalize, _STATUSES)), *rows]))
    return 1 if failures else 0
