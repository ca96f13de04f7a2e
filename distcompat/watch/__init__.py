"""The watch, which explains hangs and names ranks that disagree or are slow.

Each rank records its calls (`recorder`, `history`). Now and then the ranks exchange snapshots
through the store (`rounds`, `board`), and one of them turns those into findings (`judge`).
docs/hangs.md and docs/disagree.md describe what it reports.

Four words are used throughout:

- A *track* is the sequence of calls on one backend of one process group.
- A *channel* is the sequence of sends to one peer, or of recvs from it, within a track.
- A *round* is one exchange of snapshots.
- A *token* identifies one ``init_process_group``, and is the same on all of its ranks.
"""
