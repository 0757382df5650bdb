// Composites that normalize along the last axis, and the losses built on them.

class Graph_RowOp<string mnemonic, list<Trait> traits = []>
    : Graph_TensorOp<mnemonic,
        traits # [Rule<Differentiable>, Rule<Sliceable>, Rule<Composite>]>;

def LayerNormOp : Graph_RowOp<"layer_norm"> {
  let summary = "Normalizes each row, then scales and shifts it";
  let description = [{
    All operands have the same shape. With `rms` the mean is not removed. The
    gradient recomputes the statistics, which is free while a row is in
    registers.
  }];
  let arguments = (ins Graph_Tensor:$input, Graph_Tensor:$scale,
                       Graph_Tensor:$shift, Graph_Real:$epsilon, UnitAttr:$rms);
}

def SoftmaxOp : Graph_RowOp<"softmax", [Rule<HasPrecisionRule>]> {
  let summary = "The softmax of each row, or with `log` its logarithm";
  let arguments = (ins Graph_Tensor:$input, UnitAttr:$log);
}

def CrossEntropyOp : Graph_RowOp<"cross_entropy", [Rule<HasPrecisionRule>]> {
  let summary = "Each row's loss for its label; zero where that is `ignored`";
  let arguments = (ins Graph_Tensor:$logits, Graph_Tensor:$labels,
                       Graph_Int:$ignored);
}

def MeanLossOp : Graph_TensorOp<"mean_loss",
                                [Rule<Differentiable>, Rule<Composite>]> {
  let summary = "A sum of losses over the number of labels; zero if there is none";
  let description = [{
    This marks the count, which weighs batches against each other and shows that
    a step has nothing to learn.
  }];
  let arguments = (ins Graph_Tensor:$total, Graph_Tensor:$count);
}
