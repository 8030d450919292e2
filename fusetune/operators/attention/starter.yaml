# y = softmax(scale · q kᵀ + mask) v. `tune check` validates this file, and `tune run` tunes it.
workload:
  op: attention
  heads: 12              # batch, heads, lengths and head_size: a number, or a list of them
  length: 512
  head_size: 64
  # batch: 1
  # kv_heads: 4          # fewer than heads for grouped queries
  # kv_length: 1024      # default: the length
  # causal: bottom_right # or top_left; for equal lengths, true
  # mask: [batch, key]   # the axes of an additive mask, among batch, head, query and key
  # scale: 0.125         # default: 1 / sqrt(head_size)
  # dtype: float32       # default: float16 on CUDA, float32 elsewhere
target: auto             # auto, cpu, cuda; or {kind: cpu, threads: 1}, {arch: sm_90a}
search: {trials: 32, seed: 0}      # also time_budget: 10m, patience: 20
# space: {key_block: 128}          # pins or narrows knobs; `tune check` lists them
