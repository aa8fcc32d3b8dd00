"""A worker, and the tasks that it runs: probes, local steps, evaluations and the preflight."""
