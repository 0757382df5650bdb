def GatherOp : Graph_KernelOp<"gather", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Evaluable>, Rule<Kernel, ["getLinkBytes"]>, Rule<Lookup>]> {
  let summary = "Takes entries of a table along one axis";
  let description = [{
    The indices' axes replace `axis`. A negative index counts from the end, and
    one out of range gives NaN. The entry at `padding_index` gets no gradient.
    With `from_host`, the table is read where it lies, in host memory. If it
    is `batched`, the table and the indices share their first axis.
  }];
  let arguments = (ins Graph_Tensor:$table, Graph_Tensor:$indices,
      Graph_Int:$axis, DefaultValuedAttr<Graph_Int, "-1">:$padding_index,
                       UnitAttr:$from_host, UnitAttr:$batched);
}

def ScatterAddOp : Graph_KernelOp<"scatter_add", [Rule<Differentiable>,
    Rule<Sliceable, ["prefersWhole"]>, Rule<HasPrecisionRule>, Kernel]> {
  let summary = "Adds rows into an f32 table of zeros: the gradient of gather";
  let arguments = (ins Graph_Tensor:$rows, Graph_Tensor:$indices,
                       Graph_Int:$axis, Graph_Int:$padding_index,
                       UnitAttr:$batched);
}

def ConcatOp : Graph_KernelOp<"concat", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Evaluable>, Rule<Kernel, ["acceptsLayout"]>]> {
  let summary = "Joins tensors along one axis";
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, Graph_Int:$axis);
}
