# A decoder with a key-value cache. export_onnx.py writes its files, and generate.py runs its export.
workload:
  op: graph
  onnx: model.onnx
  sample: sample.npz
  sizes:
    length: {max: 128, typical: [1, 32]}  # the tokens of one call: a prompt, and then one at a time
    past_length: {min: 0, max: 1023, typical: 64}
target: cpu
search: {time_budget: 6m}
