"""A spec file: its text, its keys, and the jobs that it asks for."""
