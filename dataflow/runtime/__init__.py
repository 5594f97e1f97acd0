"""What stands between the API and the scheduler: the supervision of runs and of scripts."""
