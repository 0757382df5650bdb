def Reduction : Graph_Enum<"Reduction", [
  ["Sum", "sum"], ["Max", "max"], ["Min", "min"]]>;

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

def CumSumOp : Graph_TensorOp<"cumsum", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Evaluable>, Rule<HasPrecisionRule>, Kernel]> {
  let summary = "Inclusive running sums along the last axis";
  let arguments = (ins Graph_Tensor:$input, UnitAttr:$reverse);
}

def SquaredNormOp : Graph_TensorOp<"squared_norm",
    [Rule<Kernel, ["specialize", "getWorkspaceBytes"]>]> {
  let summary = "The sum of the squares of all elements of many tensors";
  let arguments = (ins Variadic<Graph_Tensor>:$inputs,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$workspace);
  let extraClassDeclaration = [{
    /// A CUDA kernel takes 4 KiB of arguments.
    static constexpr size_t kMaxInputs = 256;
  }];
}
