"""Memory and time beside plain training and PyTorch's own checkpointing."""
