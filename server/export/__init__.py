"""Export makes a bundle from a TorchRec model, a checkpoint or arrays."""
