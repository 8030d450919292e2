"""The backend of `torch.compile`. Only PyTorch imports it, through an entry point."""
