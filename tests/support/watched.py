"""Running ranks that may hang, and reading what the watch has logged on any of them."""

import inspect
import logging
import re
import tempfile
import time
from pathlib import Path

import ranks

from distcompat.watch.findings import FindingId

QUICK = {"DISTCOMPAT_STALL": "1.5", "DISTCOMPAT_PROBE": "0"}
_SEPARATOR = "\0"


def run(function, size, *args, until=None, env=None, on=ranks, **keywords):
    """Return the messages of the watch, from all ranks.

    With ``until``, the ranks are ended shortly after a message has begun with that text.
    ``on``: the module whose ``run`` starts them.
    """
    with tempfile.NamedTemporaryFile() as file:
        seen = []

        def is_over():
            if not seen and any(one.startswith(until) for one in _read(file.name)):
                seen.append(time.monotonic())
            return seen and time.monotonic() > seen[0] + 0.5  # For any second message.

        keywords |= {"env": env, "until": until and is_over}
        try:
            on.run(_logged, size, file.name, function, args, **keywords)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *_read(file.name)])) from None
        return _read(file.name)


def _logged(rank, path, function, args):
    handler = logging.FileHandler(path)
    handler.terminator = _SEPARATOR
    logging.getLogger("distcompat").addHandler(handler)
    return function(rank, *args)


def _read(path):
    messages = [
        one.removeprefix("distcompat: ") for one in Path(path).read_text().split(_SEPARATOR)
    ]
    return [one for one in messages[:-1] if re.match(r"[a-z-]+: |rank \d|the watch|ending", one)]


def in_output(output):
    """Return the first lines of the watch's messages in a rank's output."""
    return re.findall(rf"distcompat: (?:{'|'.join(FindingId)}|the watch has failed)\b.*", output)


def only(messages, finding_id):
    """Return the one finding of this id. A busy machine may add a late rank under `QUICK`."""
    found = [one for one in messages if one.startswith(f"{finding_id}: ")]
    others = [one for one in messages if not re.match(r"(late|silent)-rank: |rank \d", one)]
    assert len(found) == 1 and set(others) <= set(found), "\n".join(messages)
    return found[0]


def line_of(function, text):
    """Return the site of the line of ``function`` that has this text, as a finding gives it."""
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + index for index, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getfile(function)).name}:{number} in {function.__name__}"


def side(finding, who):
    """Return the line of a finding about these ranks, such as "ranks 1, 2"."""
    lines = [
        line for line in finding.splitlines() if line.strip().startswith((f"{who} (", f"{who}:"))
    ]
    assert len(lines) == 1, finding
    return lines[0].partition(": ")[2].strip()
