"""``python tests/support/catalogue_page.py`` rewrites docs/catalogue.md from the code."""

import textwrap
from pathlib import Path

from distcompat.faults import catalogue

PAGE = Path(__file__).parents[2] / "docs" / "catalogue.md"
HEAD = """# The catalogue of known faults

<!-- Written by tests/support/catalogue_page.py, from distcompat/faults/. -->

The catalogue decides where there was no probe, and adds what a small probe cannot see. A verdict of
`distrusted` names one of these ids. To add one, see [adding a fault](adding-a-fault.md).

An entry with no version affects every release that was looked at. A range with no "below" has no
known fix, so every later release counts as affected, and so does a version that cannot be read.
*Reproduced* means on a CPU, with the real software. The *mock* runs torch's real
`ProcessGroupNCCL` on a CPU, [with no GPU](support.md#nccl-on-a-mock).
"""


def handling(fault):
    if fault.covers and fault.escapes_probe:
        return "uses a fallback, even where the probe passes"
    if fault.covers:
        return "uses a fallback, unless the probe shows that the call is right"
    if fault.patch:
        return f"repairs it (`{fault.patch}`)"
    return "warns, but cannot repair it" if fault.warns else "does not repair it"


def entry(fault):
    rows = {
        "Affected": fault.affected,
        "Errors": "; ".join(f"`{text}`" for text in fault.errors),
        "distcompat": handling(fault),
        "Cure without it": fault.cure,
        "Evidence": f"[{fault.evidence}]({fault.link})",
    }
    items = [f"- **{title}:** {text}" for title, text in rows.items() if text]
    return (
        f"\n### `{fault.id}`\n\n{textwrap.fill(fault.symptom, 100)}\n\n" + "\n".join(items) + "\n"
    )


def page():
    sections = (
        f"\n## {name}\n{''.join(map(entry, own))}" for name, own in catalogue.FAMILIES.items()
    )
    return HEAD + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
