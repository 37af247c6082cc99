"""The x86 templates, as the tuner sees them."""
