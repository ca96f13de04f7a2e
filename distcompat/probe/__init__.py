"""The probe: runs small collectives, checks their values, and has all ranks agree on the result.

Each such collective is a trial. Ranks agree in rounds of a `Consensus`, in which every rank sends a
message and all get the same decision.
"""
