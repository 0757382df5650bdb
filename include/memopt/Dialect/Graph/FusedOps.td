def FusedOp : Graph_Op<"fused", [Pure, IsolatedFromAbove, SingleBlock,
    Rule<Kernel, ["acceptsLayout", "mayOverwrite", "skipsUnreadResults"]>]> {
  let summary = "A scalar body run over rows x columns elements";
  let description = [{
    Operands and results are matched by row-major position, whatever their
    shapes. Each has one element per position or one per row, except the result
    of a `column_sum`, which is `parts` x `columns`: a back end deals the rows to
    that many sums, in a fixed way of its own, so that they can run in parallel.

    The body computes in f32, i64 and i1, with ops of `arith` and `math`. An
    element is read before any result at its position is written.
  }];
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, Graph_Int:$rows,
                       Graph_Int:$columns,
                       DefaultValuedAttr<Graph_Int, "1">:$parts);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$scalars);
  let assemblyFormat = [{
    $inputs attr-dict-with-keyword `:` functional-type($inputs, $outputs) $scalars
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether an operand or a result has one element per position.
    bool isPerElement(::mlir::Value value);
    /// A copy without the results in `dropped`, or the work only they needed.
    FusedOp cloneWithout(::mlir::OpBuilder &b, ::mlir::ValueRange inputs,
                         const ::llvm::BitVector &dropped);
  }];
}

def Graph_Scalar : AnyTypeOf<[F32, I64, I1]>;

class Graph_ScalarOp<string mnemonic>
    : Graph_Op<mnemonic, [Pure, AllTypesMatch<["input", "result"]>]> {
  let results = (outs Graph_Scalar:$result);
}

def RoundOp : Graph_ScalarOp<"round"> {
  let summary = "The value as storing it in a narrower type would leave it";
  let arguments = (ins Graph_Scalar:$input, TypeAttr:$storage);
  let assemblyFormat = "$input `to` $storage attr-dict `:` type($result)";
}

def RowReduceOp : Graph_ScalarOp<"row_reduce"> {
  let summary = "The reduction of the current row";
  let arguments = (ins Reduction:$kind, Graph_Scalar:$input);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def ColumnSumOp : Graph_ScalarOp<"column_sum"> {
  let summary = "The sum down the current column and part; can only be yielded";
  let arguments = (ins F32:$input);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def RandomOp : Graph_Op<"random", [Pure]> {
  let summary = "The draw in [0, 65536) for a key and an index";
  let arguments = (ins I64:$key, I64:$index);
  let results = (outs I64:$result);
  let assemblyFormat = "$key `,` $index attr-dict";
}

def Fp8ScaleOp : Graph_Op<"fp8_scale", [Pure]> {
  let summary = "The power of two that brings values of this size within e4m3";
  let arguments = (ins F32:$largest);
  let results = (outs F32:$result);
  let assemblyFormat = "$largest attr-dict";
}

def Fp8CodeOp : Graph_Op<"fp8_code", [Pure]> {
  let summary = "The bits of the nearest finite e4m3 float";
  let arguments = (ins F32:$value);
  let results = (outs I64:$result);
  let assemblyFormat = "$value attr-dict";
}

def YieldOp : Graph_Op<"yield", [Pure, Terminator]> {
  let summary = "The scalars that the results store";
  let arguments = (ins Variadic<Graph_Scalar>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}
