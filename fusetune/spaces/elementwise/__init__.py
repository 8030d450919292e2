"""The `elementwise` family, for every kind of target."""
