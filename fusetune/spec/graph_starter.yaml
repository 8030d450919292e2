# A whole model. `tune check` lists its decisions, and `tune run` tunes it.
workload:
  op: graph
  onnx: model.onnx       # beside this file; it needs the onnx extra. Or relax: model.py:build
  # sample: inputs.npz   # real inputs by name, as from numpy.savez; integer inputs need them
  # inputs: {x: [1, 64]} # or just the shapes, for random float inputs
  # sizes: {batch: 1}    # or the sizes that the model names
  # dtype: float16       # for its matmuls and convolutions, as tensor cores need
  # max_error: 0.02      # or search bfloat16 and int8 within this error; give sample several files
target: auto             # auto, cpu, cuda; or {kind: cpu, threads: 1}, {arch: sm_90a}
search: {seed: 0}        # also time_budget: 10m, trials: 200
# space: {"fuse.*": true}    # pins decisions, by name or by pattern
# runner: {kind: rpc, host: 127.0.0.1, port: 9090}    # measure where `tune serve` runs
# results: results
