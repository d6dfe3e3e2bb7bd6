"""Export of a fitted table model to ONNX.

`tensor` records numpy operations as ONNX nodes, so a method that is plain array arithmetic, such as a
kernel's `block`, is exported by calling it. The other modules have converters for the methods that branch on
the data or write into preallocated arrays. `model` assembles the graph, and compares it with the model before
returning it.
"""
