// Ops that move no data. A kernel reads through a chain of them with strides.

class Graph_ViewOp<string mnemonic> : Graph_TensorOp<mnemonic,
    [Rule<ViewLike>, Rule<Differentiable>, Rule<Sliceable>,
     SameOperandsAndResultElementType]>;

def ReshapeOp : Graph_ViewOp<"reshape"> {
  let summary = "The same elements in the same order, under another shape";
  let arguments = (ins Graph_Tensor:$source);
}

def TransposeOp : Graph_ViewOp<"transpose"> {
  let summary = "Axis i of the result is axis permutation[i] of the source";
  let arguments = (ins Graph_Tensor:$source, DenseI64ArrayAttr:$permutation);
}

def BroadcastOp : Graph_ViewOp<"broadcast"> {
  let summary = "Repeats the source along its axes of size 1";
  let arguments = (ins Graph_Tensor:$source);
}

def SliceOp : Graph_ViewOp<"slice"> {
  let summary = "A run along one axis, as long as the result's";
  let arguments = (ins Graph_Tensor:$source, Graph_Int:$axis, Graph_Int:$start);
}
