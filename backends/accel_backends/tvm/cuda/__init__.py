"""NVIDIA GPUs: tensor-core templates, compiled by NVRTC and launched through the driver."""
