"""The doctor, which checks a machine, a job's ranks, or files from another machine.

`run` starts and watches child processes, `checks` and `sweep` examine a stack, `pasted` reads
another machine's files, and `report` holds and shows the result. Only the children import torch, so
that a crash or a hang in it becomes a finding.
"""
