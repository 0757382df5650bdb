// What a model says of its training that its forward arithmetic does not.

def TapOp : Graph_TensorOp<"tap", [Rule<HasPrecisionRule>]> {
  let summary = "Its value, whose cotangent goes to custom gradients alone";
  let description = [{
    The result counts as depending on the `sources`, which those gradients may
    reach. `id` keeps the taps of equal values apart. It has no axes, since a
    custom gradient may mix rows.
  }];
  let arguments = (ins Graph_Tensor:$value, Variadic<Graph_Tensor>:$sources,
                       Graph_Int:$id);
}

def CotangentOp : Graph_TensorOp<"cotangent", [Rule<HasPrecisionRule>]> {
  let summary = "Stands for the cotangent of a tap, until differentiation";
  let arguments = (ins Graph_Tensor:$tap);
}

def CustomGradientOp : Graph_Op<"custom_gradient"> {
  let summary = "Adds `gradient` to the cotangent of `source`";
  let description = [{
    `gradient` may read the cotangents of the `taps`. Differentiation builds it
    again once it knows them all, unless the loss depends on none of the taps.
  }];
  let arguments = (ins Graph_Tensor:$source, Graph_Tensor:$gradient,
                       Variadic<Graph_Tensor>:$taps);
  let assemblyFormat = "operands attr-dict `:` type(operands)";
  let hasVerifier = 1;
}

def ByModeOp : Graph_TensorOp<"by_mode", [Rule<Stochastic>]> {
  let summary = "One value in training, and another in evaluation";
  let arguments = (ins Graph_Tensor:$training, Graph_Tensor:$evaluation);
}
