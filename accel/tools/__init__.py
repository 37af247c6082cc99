"""What measures or works offline: benchmark, profile, tune and export."""
