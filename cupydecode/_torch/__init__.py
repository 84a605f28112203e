"""Custom ops for torch.compile and autograd. Every module here imports torch."""
