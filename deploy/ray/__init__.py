"""Deployments on a Ray cluster. Ray is an optional dependency, which only this folder imports."""
