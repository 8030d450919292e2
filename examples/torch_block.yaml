# It needs PyTorch: uv run --extra torch --with torch tune run examples/torch_block.yaml
workload:
  op: graph
  torch: torch_block.py:build
  inputs: {x: [1, length, 256]}
  sizes: {length: {max: 128}}
target: cpu
search: {time_budget: 40}
