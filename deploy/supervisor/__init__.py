"""Runs roles as child processes of one host, and replaces the dead and the frozen."""
