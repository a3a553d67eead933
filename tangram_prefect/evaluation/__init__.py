"""Trials of tasks in Harbor's format: reading them, running them, and their results."""
