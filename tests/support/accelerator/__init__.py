"""A test accelerator: the device type "sim", with streams, events, an allocator and a race checker.

``build`` compiles it, ``device`` registers it in a rank's process, and ``backend`` gives it
collectives with XCCL's or RCCL's order. It cannot show a stream that hangs, or a real capture.
"""
