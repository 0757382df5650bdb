// Ops that run on the tensor cores.

class ProductKernel<list<string> more = []>
    : Rule<Kernel, ["acceptsLayout", "specialize", "getWorkspaceBytes",
                    "getFlops"] # more>;

def MatmulOp : Graph_TensorOp<"matmul",
    [Rule<Differentiable>, Rule<Sliceable>, Rule<HasPrecisionRule>,
     Rule<Composite>, ProductKernel<["mayOverwrite"]>,
     AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Matrix products over equal leading axes, plus a bias";
  let description = [{
    One matrix may have a bias of the result's type, with a value per column or
    per element. The result has the factors' type, or f32.
  }];
  let arguments = (ins Graph_Tensor:$lhs, Graph_Tensor:$rhs,
                       Optional<Graph_Tensor>:$bias,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$workspace);
  let extraClassDeclaration = [{
    int64_t getDepth() { return shapeOf(getLhs()).back(); }
    /// Whether the bias has a value per element.
    bool hasAddend() { return getBias() && rankOf(getBias()) == 2; }
    /// The sum with a much thinner product, as an adapter's is, or null. That
    /// one runs first, and this one's arithmetic hides the reading of it.
    ::mlir::Value buildSumWith(Builder &b, MatmulOp thin);
  }];
}

def DequantizeOp : Graph_TensorOp<"dequantize", [Rule<Kernel, ["isFleeting"]>]> {
  let summary = "The matrix that a quantized variable encodes";
  let arguments = (ins Graph_Tensor:$stored, Encoding:$encoding);
  let assemblyFormat = [{
    $encoding $stored attr-dict `:` functional-type($stored, $result)
  }];
}
