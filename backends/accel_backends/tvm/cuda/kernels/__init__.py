"""TensorIR templates for CUDA, each written from the point of view of one thread."""
