"""From a user's model to a plain graph, through Relax and TVM's passes. Runs in a worker."""
