"""Times Fuseline beside eager PyTorch and torch.compile: `python -m benchmarks --help`."""
