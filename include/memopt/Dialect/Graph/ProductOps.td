// Ops that run on the tensor cores.

def MatmulOp : Graph_KernelOp<"matmul",
    [Rule<Differentiable>, Rule<Sliceable>, Rule<HasPrecisionRule>,
     Rule<Composite>, Rule<Kernel, ["acceptsLayout", "mayOverwrite"]>]> {
  let summary = "Matrix products over equal leading axes, plus a bias";
  let description = [{
    One matrix may have a bias of the result's type, with a value per column or
    per element. The result has the factors' type, or f32. With `fp8`, the right
    factor is a weight, and `memopt-round-products` will round both.
  }];
  let arguments = !con((ins Graph_Tensor:$lhs, Graph_Tensor:$rhs,
                            Optional<Graph_Tensor>:$bias), Workspace,
                       (ins UnitAttr:$fp8));
  let extraClassDeclaration = [{
    int64_t getDepth() { return shapeOf(getLhs()).back(); }
    /// Whether the bias has a value per element.
    bool hasAddend() { return getBias() && rankOf(getBias()) == 2; }
    /// The sum with a much thinner product, as an adapter's is, or null. That
    /// one runs first, and this one's arithmetic hides the reading of it.
    ::mlir::Value buildSumWith(Builder &b, MatmulOp thin);
  }];
}

def ThinPairOp : Graph_KernelOp<"thin_pair",
    [Rule<Kernel, ["acceptsLayout", "getLaunches"]>]> {
  let summary = "Two thin products that read one matrix once";
  let description = [{
    `for_rows` is matrix * by_column, and `for_columns` is transpose(matrix) *
    by_row. With `transposed`, the result is that one's transpose.
  }];
  let arguments = !con((ins Graph_Tensor:$matrix, Graph_Tensor:$by_column,
                            Graph_Tensor:$by_row, UnitAttr:$transposed), Workspace);
  let results = (outs Graph_Tensor:$for_rows, Graph_Tensor:$for_columns);
}

def DequantizeOp : Graph_KernelOp<"dequantize", [Rule<Kernel, ["isFleeting"]>]> {
  let summary = "The matrix that a quantized variable encodes";
  let description = [{
    `factors` is empty, or an adapter's [rows, rank] and [rank, columns]. Their
    product times `scale` is added before the result is rounded.
  }];
  let arguments = (ins Graph_Tensor:$stored, Variadic<Graph_Tensor>:$factors,
                       Encoding:$encoding,
                       DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$grouping,
                       OptionalAttr<F64Attr>:$scale);
  let assemblyFormat = [{
    $encoding $stored (`,` $factors^)? attr-dict `:` functional-type(operands, $result)
  }];
}
