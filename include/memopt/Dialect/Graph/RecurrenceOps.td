// In the order of RecurrenceForm::Cell.
def Cell : Graph_Enum<"Cell", [
  ["Relu", "relu"], ["Tanh", "tanh"], ["Lstm", "lstm"], ["Gru", "gru"]]>;

class Graph_RecurrenceOp<string mnemonic, list<Trait> traits,
                         list<string> overridden>
    : Graph_KernelOp<mnemonic, traits # [Rule<Sliceable>,
        Rule<Kernel, ["acceptsLayout", "getLaunches"] # overridden>]> {
  dag tensors = (ins Cell:$kind, Graph_Tensor:$input, Graph_Tensor:$weights,
                     Graph_Tensor:$hidden);
  dag options = !con((ins UnitAttr:$cudnn), Workspace);
  let assemblyFormat = [{
    $kind operands attr-dict `:` functional-type(operands, results)
  }];
}

def RecurrenceOp : Graph_RecurrenceOp<"recurrence", [Rule<Differentiable>,
    Rule<Sequential>, Rule<HasPrecisionRule, ["narrowsAllResults"]>],
    ["getLibraryBytes"]> {
  let summary = "One recurrent layer, in one direction or in both";
  let description = [{
    The input is [step, batch, feature], states are [direction, batch, unit],
    and the output is [step, batch, direction * unit]. Only an LSTM has a cell.
    The weights are one vector: each direction's input and recurrent matrices,
    then each direction's two biases, with gates in PyTorch's order.

    `reserve` is what the gradient needs, in a form that is the back end's own.
    Choosing the kernel gives it the size that the target needs, which is one
    element per row if nothing reads it.
  }];
  let arguments = !con(tensors, (ins Optional<Graph_Tensor>:$cell), options);
  let results = (outs Graph_Tensor:$output, Graph_Tensor:$reserve,
                      Optional<Graph_Tensor>:$last_cell);
  let extraClassDeclaration = [{
    static RecurrenceOp make(Builder &b, Cell kind, ::mlir::Value input,
                             ::mlir::Value weights, ::mlir::Value hidden,
                             ::mlir::Value cell);
  }];
}

def RecurrenceGradOp : Graph_RecurrenceOp<"recurrence_grad", [],
                                          ["isRepeatable"]> {
  let summary = "The gradients of a recurrence's operands; spoils the reserve";
  let description = [{
    For an LSTM, `cells` are the first cell and the gradient of the last. With
    `frozen`, the gradient of the weights may be left unwritten.
  }];
  let arguments = !con(tensors, (ins Graph_Tensor:$output,
      Graph_Tensor:$reserve, Graph_Tensor:$output_grad,
      Variadic<Graph_Tensor>:$cells, UnitAttr:$frozen), options);
  let results = (outs Graph_Tensor:$input_grad, Graph_Tensor:$weights_grad,
                      Graph_Tensor:$hidden_grad,
                      Optional<Graph_Tensor>:$cell_grad);
}
