"""What backends share: FX rewrites, values derived from weights, and programs that PyTorch runs."""
