"""Exports plain PyTorch tables: nn.Embedding and nn.EmbeddingBag."""
