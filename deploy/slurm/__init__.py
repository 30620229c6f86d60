"""Deployments inside a Slurm job."""
