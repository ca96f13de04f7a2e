"""Patches above the collectives: FSDP2, DDP, meshes and autograd."""
