def SortOp : Graph_KernelOp<"sort", [Rule<Differentiable>, Rule<Sliceable>,
                                     Rule<Evaluable>, Kernel]> {
  let summary = "The positions along the last axis, in the order of their keys";
  let description = "Equal keys keep their order, and NaN counts as the largest.";
  let arguments = (ins Graph_Tensor:$keys, UnitAttr:$descending);
}
