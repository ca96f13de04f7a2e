"""Patches to the parts of torch above the collectives: FSDP2, DDP, meshes and autograd."""
