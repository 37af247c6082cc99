"""The CUDA templates, as the tuner sees them."""
