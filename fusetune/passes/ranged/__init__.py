"""Import a model whose sizes vary.

`importer` converts an ONNX graph node by node, since each shape is needed to fold the next nodes.
`arithmetic` computes with sizes, and `operators` converts the nodes that take sizes as settings.
`windows` does so for convolutions, pooling and resizing. `agreement` checks what TVM takes on
trust, and `ties` finds the names that follow from others. `indices` finds the lookups that pass
a table's end, and `ramps` turns others into views.
"""
