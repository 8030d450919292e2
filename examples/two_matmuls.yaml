# With no params, the weights stay inputs. Add `params: weights.npz` to bind them.
workload: {op: graph, relax: "two_matmuls.py:Model"}
search: {trials: 16}
