"""Causal language models: each call becomes steps of a fixed size over a preallocated KV cache."""
