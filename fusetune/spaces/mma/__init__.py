"""The `mma` family: tensor cores through `mma_schedule`."""
