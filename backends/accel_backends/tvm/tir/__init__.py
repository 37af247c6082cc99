"""The vocabulary over TensorIR in which every target's kernels are written."""
