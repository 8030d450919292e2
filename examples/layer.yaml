# One transformer layer's operators, under one budget and in one export.
#   tune run examples/layer.yaml && tune export examples/layer.yaml --out out/layer
# Then, in Python: up = fusetune.load("out/layer")["up"].bind(b=weights)
workload:
  - {name: qkv, op: gemm, m: 128, n: 1152, k: 384, b_constant: true, epilogue: [bias]}
  - {name: attend, op: attention, heads: 12, length: 128, head_size: 32, mask: [batch, key]}
  - {name: up, op: gemm, m: 128, n: 1536, k: 384, b_constant: true, epilogue: [bias, gelu]}
  - {name: down, op: gemm, m: 128, n: 384, k: 1536, b_constant: true, epilogue: [bias, residual]}
search: {time_budget: 2m}
