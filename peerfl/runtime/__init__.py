"""What drives nodes: the simulator, links over torch.distributed, and the launcher."""
