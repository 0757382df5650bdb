"""A run, from its start to the folder that it leaves."""
