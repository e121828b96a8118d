"""The layers: `moe`, `grouped_experts`, `linear` and the grouped GEMM. Each is built from `Projection`.

The files of this package share these words, beside those of docs/architecture.md:

- A *form* of a matrix is one of its representations: the BF16 original, the copy that is quantized along its
  rows, or the copy that is quantized along its columns. A GEMM needs the blocks of both operands to lie along
  the axis that it sums over. So the forward reads a weight's form along K (its rows), and an MXFP8 input
  gradient reads its form along N (its columns).
- A *frozen* weight exists only in quantized form, and gets no gradient.
- *Halves* are a gate weight and an up weight that are separate tensors.
- `hidden` is the BF16 result of a GEMM before its bias and activation.
- An *anchor* is a tensor that takes no memory of its own, and stands in autograd's graph for a result that
  cannot carry a gradient itself, such as a quantized one.
- The *tether* is an empty, last output of an autograd Function, by which autograd.py refuses a second
  derivative.

A function under `@native_op` only describes the outputs, for tracing. The op itself runs in Rust.
"""
