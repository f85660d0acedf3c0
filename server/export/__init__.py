"""Export makes a bundle from a PyTorch or TorchRec model, a checkpoint or arrays."""
