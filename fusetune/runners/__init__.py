"""Build, check and time candidates, in processes other than the one that searches."""
