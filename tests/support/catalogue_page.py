"""``python tests/support/catalogue_page.py`` rewrites docs/catalogue.md from the code."""

import re
import textwrap
from pathlib import Path

from distcompat.faults import catalogue

PAGE = Path(__file__).parents[2] / "docs" / "catalogue.md"
HEAD = """# Known faults

<!-- Written by tests/support/catalogue_page.py, from distcompat/faults/. -->

This catalogue lists the faults that distcompat knows in torch and its backends. Search it for your
error message, or run [the doctor](doctor.md) to see which ones affect you. You can also look up an
id from the command line:

```console
$ distcompat explain gloo-ignores-strides
gloo-ignores-strides
  Cause       A non-contiguous tensor gets wrong values, and its neighbours are
              overwritten.
  Affected    gloo
  distcompat  repairs it: add `import distcompat.auto`.
  Cure        Pass a contiguous copy, and copy the result back.
...
```

distcompat uses these entries for what its test at start-up, the *probe*, does not try or cannot
see. A *fallback* is a [replacement for the faulty call](repairs.md#how-it-decides).

An entry that names no version affects every release that was examined. A range with no "below" has
no known fix, so every later release counts as affected, and so does a version that cannot be read.
*Reproduced* means that the fault was seen on a CPU, with the real software. The *mock* runs torch's
real `ProcessGroupNCCL` on a CPU, [with no GPU](support.md#nccl-on-a-mock).

You can [add a fault](adding-a-fault.md), or jump to a section:

"""


def contents():
    anchors = (
        re.sub(r"[^\w -]", "", name.lower()).replace(" ", "-") for name in catalogue.FAMILIES
    )
    return "".join(map("- [{}](#{})\n".format, catalogue.FAMILIES, anchors))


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
        "Without distcompat": fault.cure,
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
    return HEAD + contents() + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
