"""The runtime, in this process and in those of further ranks. It does not need PyTorch."""
