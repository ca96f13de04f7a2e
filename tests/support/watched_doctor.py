"""The doctor's command, for tests that must not race its --timeout on a busy machine.

They give it a long one. SIGUSR2 moves its clock on, so that the time is nearly up. Without --json,
it also tells on stderr of every stage that a rank begins: its own progress may miss a short one.
"""

import signal
import sys
import time

from distcompat.cli import main
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.supervisor import Supervisor

SECONDS_LEFT = 4


def enter(supervisor, stock=Supervisor.__enter__, clock=time.monotonic):
    def move_on(*_):
        skipped = max(0, supervisor.task.deadline - SECONDS_LEFT - clock())
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        time.monotonic = lambda: clock() + skipped

    signal.signal(signal.SIGUSR2, move_on)
    return stock(supervisor)


def apply(progress, event, stock=Progress.apply):
    stock(progress, event)
    if event["kind"] == "began" and "--json" not in sys.argv:
        print(f"began {event['stage']}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    Supervisor.__enter__, Progress.apply = enter, apply
    sys.exit(main(sys.argv[1:]))
