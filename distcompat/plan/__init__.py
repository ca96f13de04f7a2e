"""Calls, their kinds, the verdicts on those, and the routes that follow from the verdicts. Pure."""
