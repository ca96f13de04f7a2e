"""The wrappers that replace torch's methods and kernels, and the ledger that undoes them.

A call on a process group enters through `methods`, and a functional collective through
`functional`. `decision` chooses whether it needs a fallback, and `calls` then runs it.
"""
