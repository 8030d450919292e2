"""What stored results say, found with no device, no spec and no TVM."""
