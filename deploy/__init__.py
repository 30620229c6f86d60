"""Starts a deployment's processes and keeps them running: on this host, on Ray or in a Slurm job."""
