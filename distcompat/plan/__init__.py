"""Decides which fallbacks each kind of call needs, from what is known about the backend.

A cell is a kind of call, a verdict says whether the backend gets a cell right, and a route is the
chain of fallbacks for a cell that it does not. Nothing here communicates.
"""
