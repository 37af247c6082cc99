"""Relax passes, one a file. `pipeline` lists their order."""
