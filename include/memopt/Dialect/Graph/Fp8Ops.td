// Products in FP8. A code is a byte that holds an e4m3 float, and stands for that
// times its scale, which is a power of two.

def RoundWeightOp : Graph_KernelOp<"round_weight",
    [Rule<Kernel, ["acceptsLayout", "isFleeting", "getLaunches"]>]> {
  let summary = "The codes of a weight or of its transpose, with one scale";
  let description = [{
    `stored` is a matrix in bf16, or the bytes that encode one. Those are first
    rounded to bf16, so that they give the codes of their expanded matrix.
  }];
  let arguments = !con((ins Graph_Tensor:$stored, Encoding:$encoding,
                            DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$grouping,
                            UnitAttr:$transposed), Workspace);
  let results = (outs Graph_Tensor:$codes, Graph_Tensor:$scale);
}

def Fp8MatmulOp : Graph_KernelOp<"fp8_matmul",
    [Rule<Sliceable>, Rule<Kernel, ["mayOverwrite"]>]> {
  let summary = "scale * lhs * transpose(rhs) + addend, in bf16, from codes";
  let arguments = !con((ins Graph_Tensor:$lhs, Graph_Tensor:$rhs, Graph_Tensor:$scale,
                            Optional<Graph_Tensor>:$addend), Workspace);
}
