"""Prints findings.md from the rules' own files. `make docs` stores it."""

import inspect
import textwrap

from flax_profiling._diagnosis.rules import RULES
from flax_profiling._diagnosis.rules.elsewhere import REPORTED_ELSEWHERE

HEAD = """\
# Findings

<!-- Written by findings.py from flax_profiling/_diagnosis/rules/. Edit those. -->

This page lists every kind of finding. A finding is logged once, stored at once, and listed in
`load_job(folder).summary()["findings"]`. Each has `kind`, `step`, `process`, `cost_seconds`,
`message` and `advice`. A repeat adds to its `count`, `cost_seconds` and `last_step`, unless it is
over three times worse, which makes a new finding. Many have these keys too:

| Key | Meaning |
|---|---|
| `where` | The line of your code, or `None` |
| `expected_speedup` | 1.8 means 1.8 times the steps a second |
| `expected_bytes` | The memory that the fix frees, on one device or on the host |

[Health](health.md) and [Advice](advice.md) say how `HealthCallback` measures, and what it misses.
"""

print(HEAD)
for kind in (kind for rule in RULES for kind in rule.kinds):
    print(f"## `{kind.name}`\n")
    for paragraph in inspect.cleandoc(kind.manual).split("\n\n"):
        print(textwrap.fill(paragraph, 105, break_on_hyphens=False), end="\n\n")
print(
    "## Findings of other parts\n\nThese need no `HealthCallback`. Each message says what to do.\n"
)
print("| Kind | What went wrong |\n|---|---|")
for kind in REPORTED_ELSEWHERE:
    print(f"| `{kind.name}` | {kind.manual} |")
