workload: {op: custom, template: softmax.py:softmax}
search: {trials: 16}
