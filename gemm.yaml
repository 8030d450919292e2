# c = epilogue(a @ b). `tune check` validates this file, and `tune run` tunes it.
workload:
  op: gemm
  m: 1024                # m, n, k: a number, or a list to tune several shapes
  n: 1024
  k: 1024
  # batch: 1
  # dtype: float32       # default: float16 on CUDA, float32 elsewhere
  # out_dtype: float32
  # compute_dtype: bfloat16    # on the CPU, round a float32 a to bfloat16 or int8 in the kernel
  # a_transposed: false
  # b_transposed: false
  # b_constant: false    # B is a weight, so it may be packed once
  # epilogue: [scale, bias, gelu]    # also residual, gate, relu, gelu_tanh, silu
  # scale: 0.125         # the number that the step scale multiplies by
target: auto             # auto, cpu, cuda, opencl; or {kind: cpu, threads: 1}, {arch: sm_90a}
search: {trials: 64, seed: 0}      # also time_budget: 10m, patience: 20
# space: {unroll: 4, n_block: [256, 512]}    # pins or narrows knobs; `tune check` lists them
# runner: {kind: rpc, host: 127.0.0.1, port: 9090}    # measure where `tune serve` runs
# results: results
