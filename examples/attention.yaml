workload:
  op: graph
  relax: attention.py:build
  sizes: {length: 64}
  # params: attention.npz      # binds the weights. `python attention.py` writes some
# space: {combine.attention: query+key}      # `tune check` lists the decisions
search: {trials: 40}
