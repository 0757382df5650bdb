// Each function has one row in the table of Functions.cpp.
def Function : Graph_Enum<"Function", [
  ["Copy", "copy"], ["Add", "add"], ["Sub", "sub"], ["Mul", "mul"],
  ["Div", "div"], ["Rem", "rem"], ["Max", "max"], ["Min", "min"],
  ["Pow", "pow"], ["Neg", "neg"], ["Abs", "abs"], ["Exp", "exp"],
  ["Log", "log"], ["Sqrt", "sqrt"], ["Rsqrt", "rsqrt"], ["Tanh", "tanh"],
  ["Erf", "erf"], ["Sin", "sin"], ["Cos", "cos"], ["Floor", "floor"],
  ["Ceil", "ceil"], ["Sigmoid", "sigmoid"], ["Silu", "silu"], ["Relu", "relu"],
  ["Gelu", "gelu"], ["GeluTanh", "gelu_tanh"], ["Eq", "eq"], ["Ne", "ne"],
  ["Lt", "lt"], ["Le", "le"], ["And", "and"], ["Or", "or"], ["Xor", "xor"],
  ["Select", "select"], ["Random", "random"], ["Tan", "tan"], ["Asin", "asin"],
  ["Acos", "acos"], ["Atan", "atan"], ["Sinh", "sinh"], ["Cosh", "cosh"],
  ["Asinh", "asinh"], ["Acosh", "acosh"], ["Atanh", "atanh"],
  ["Expm1", "expm1"], ["Log1p", "log1p"], ["RoundEven", "round_even"],
  ["ShiftLeft", "shift_left"], ["ShiftRight", "shift_right"],
  ["StopGradient", "stop_gradient"], ["Fp8Scale", "fp8_scale"],
  ["Fp8Code", "fp8_code"]]>;

def MapOp : Graph_TensorOp<"map", [Rule<Differentiable>, Rule<Sliceable>,
    Rule<Composite>, Rule<Evaluable>, Rule<HasPrecisionRule>]> {
  let summary = "A scalar function of each element";
  let description = [{
    Computes in f32 if an operand is a float and in i64 otherwise, then converts
    to the result's type; so `copy` is also the cast. `random` maps a key and an
    index to a draw in [0, 65536). A shift by less than 0 or more than 63 moves
    every bit out. `stop_gradient` gives its operand, and passes it no gradient.
  }];
  let arguments = (ins Function:$function, Variadic<Graph_Tensor>:$inputs);
  let assemblyFormat = [{
    $function $inputs attr-dict `:` functional-type($inputs, $result)
  }];
  let extraClassDeclaration = [{
    /// The function on scalars of the operands' types, in a fused body.
    ::mlir::Value buildScalar(::mlir::OpBuilder &b, ::mlir::ValueRange scalars);
  }];
}

def DropoutOp : Graph_TensorOp<"dropout", [Rule<Differentiable>,
    Rule<Sliceable>, Rule<Composite>, Rule<Stochastic>]> {
  let summary = "Zeroes a random share of the elements and scales up the rest";
  let description = [{
    An element's fate depends on the step's random key, on `stream`, and on its
    `index` in the whole batch. So no mask is stored: the gradient, a recomputed
    copy and a slice all draw the same one. With an `origin`, the index is
    index + origin * unit, of which neither term need be stored whole.
  }];
  let arguments = (ins Graph_Tensor:$input, Graph_Tensor:$index,
                       Optional<Graph_Tensor>:$origin, Graph_Real:$ratio,
                       Graph_Int:$stream,
                       DefaultValuedOptionalAttr<Graph_Int, "1">:$unit);
}

def RotaryOp : Graph_TensorOp<"rotary",
    [Rule<Differentiable>, Rule<Sliceable>, Rule<Composite>]> {
  let summary = "input * cos + (-second half, first half) * sin, along each row";
  let description = [{
    All operands have the same shape. Unlike the slices and the concatenation
    that exporters write, this is one kernel, and so is its gradient.
  }];
  let arguments = (ins Graph_Tensor:$input, Graph_Tensor:$cos, Graph_Tensor:$sin);
}
