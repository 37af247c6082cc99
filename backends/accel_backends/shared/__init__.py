"""What the backends that run on PyTorch's runtime share: FX passes, and programs made from them."""
