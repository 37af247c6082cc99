"""The ways to run a pipeline. Each changes the pipeline in place, so one workload serves all."""
