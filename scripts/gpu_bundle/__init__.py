"""A folder that checks and times accel on a GPU machine that has only Python and PyTorch."""
