"""From ATen operators to Relax, and the passes that every target runs."""
