# y = epilogue(conv(x, w)). `tune check` validates this file, and `tune run` tunes it.
workload:
  op: conv2d
  height: 56             # batch, height, width and channels: a number, or a list of them
  # width: 56            # default: the height
  # batch: 1
  in_channels: 64
  out_channels: 64
  kernel: 3              # kernel, stride and dilation: a number, or [height, width]
  padding: 1             # also [height, width], [top, left, bottom, right] or same
  # stride: 1
  # dilation: 1
  # groups: 1            # or depthwise
  # dtype: float32       # default: float16 on CUDA, float32 elsewhere
  # layout: nhwc         # or nchw, which is slower
  # epilogue: [bias, residual, relu]
target: auto             # auto, cpu, cuda; or {kind: cpu, threads: 1}, {arch: sm_90a}
search: {trials: 32, seed: 0}      # also time_budget: 10m, patience: 20
# space: {algorithm: direct}       # pins or narrows knobs; `tune check` lists them
