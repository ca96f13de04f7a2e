"""``distcompat doctor``. Its own process never imports torch: only the children that it starts do.

`run` starts and watches those, `checks` and `sweep` examine a stack, `pasted` reads another
machine's files, and `report` holds and shows the result.
"""
