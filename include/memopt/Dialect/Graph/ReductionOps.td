def ReduceOp : Graph_TensorOp<"reduce", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Composite>, Rule<Evaluable>, Rule<HasPrecisionRule>]> {
  let summary = "Reduces the axes that have size 1 in the result";
  let description = [{
    Decomposing leaves only the two forms that fusion takes: a reduction of the
    rows of a matrix, and a sum of floats down its columns.
  }];
  let arguments = (ins Reduction:$kind, Graph_Tensor:$input);
  let assemblyFormat = [{
    $kind $input attr-dict `:` functional-type($input, $result)
  }];
  let extraClassDeclaration = [{
    bool reduces(int64_t axis) {
      return shapeOf(getInput())[axis] != getType().getDimSize(axis);
    }
  }];
}

def CumSumOp : Graph_KernelOp<"cumsum", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Evaluable>, Rule<HasPrecisionRule>, Kernel]> {
  let summary = "Inclusive running sums along the last axis";
  let arguments = (ins Graph_Tensor:$input, UnitAttr:$reverse);
}

def SquaredNormOp : Graph_KernelOp<"squared_norm", [Kernel]> {
  let summary = "The sum of the squares of all elements of many tensors";
  let arguments = !con((ins Variadic<Graph_Tensor>:$inputs), Workspace);
}
