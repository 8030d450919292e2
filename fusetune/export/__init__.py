"""A winner as a folder that ships: written by `tune export`, opened by `fusetune.load`."""
