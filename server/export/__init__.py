"""From a TorchRec model, a checkpoint or arrays to a bundle."""
