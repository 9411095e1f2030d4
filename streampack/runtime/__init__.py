"""What runs a stream in a process: its position, worker processes, and torch.distributed."""
