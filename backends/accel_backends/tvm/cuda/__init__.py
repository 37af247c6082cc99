"""NVIDIA GPUs: tensor-core templates, compiled by nvcc and launched through the driver."""
