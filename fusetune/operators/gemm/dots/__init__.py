"""GEMMs on the CPU's dot-product instructions."""
