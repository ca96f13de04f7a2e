"""Reads and builds torch.distributed's calls, and reads its internals.

Nothing here replaces anything in torch.
"""
