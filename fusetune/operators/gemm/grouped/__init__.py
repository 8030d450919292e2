"""GEMMs whose weights are quantised in groups."""
