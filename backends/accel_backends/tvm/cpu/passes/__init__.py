"""The passes that follow `fuse` when the target is a processor."""
