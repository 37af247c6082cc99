"""One call's way: find its capture and its build, run it, check it, or fall back."""
