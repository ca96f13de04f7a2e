"""A rank that has given up on a call exits normally, whenever that call returns."""

import pytest
from ranks import run_script

SURVIVORS = """
import datetime, os, time, torch.distributed as dist
import distcompat.auto, distcompat
from distcompat.c10d import process_groups

class SlowToExit:
    def __del__(self, sleep=time.sleep):
        sleep(3)

if os.environ["RANK"] == "2":
    process_groups.create_private_group = lambda *arguments: os._exit(9)
if os.environ["RANK"] == "1":  # Its call ends as rank 0's store closes, in the midst of its exit.
    os.slow = SlowToExit()
try:
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
except distcompat.MissingRanksError as error:
    print("lost", error.ranks)
"""

THREAD = """
import datetime, os, threading, time, torch.distributed as dist
from distcompat.c10d import daemon_threads

class SlowToExit:
    def __del__(self, sleep=time.sleep):
        sleep(1.5)

def wait():
    dist.HashStore().wait(["never"], datetime.timedelta(seconds=1))

if os.environ["RANK"] == "0":
    daemon_threads.start("ours", wait)
else:
    threading.Thread(target=wait, daemon=True).start()
time.sleep(0.1)
os.slow = SlowToExit()
"""


@pytest.mark.slow
def test_a_rank_that_has_caught_missing_ranks_error_exits_normally():
    for code, output in run_script(["-c", SURVIVORS], 3)[:2]:
        assert code == 0 and "lost (2,)" in output, output


@pytest.mark.slow
@pytest.mark.skipif("sys.version_info >= (3, 13)", reason="Python itself may leave it asleep")
def test_a_thread_that_leaves_torch_during_the_exit_sleeps_where_a_plain_one_aborts():
    assert [code for code, _ in run_script(["-c", THREAD], 2)] == [0, -6]
