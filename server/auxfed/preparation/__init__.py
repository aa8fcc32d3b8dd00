"""From an experiment to a job that is known to run, before any worker starts."""
