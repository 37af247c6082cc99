"""Runs a built plan on a GPU. This needs PyTorch and NVIDIA's driver, and no part of TVM."""
