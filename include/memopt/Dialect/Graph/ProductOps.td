// Ops that run on the tensor cores.

class ProductKernel<list<string> more = []>
    : Rule<Kernel, ["acceptsLayout", "specialize", "getWorkspaceBytes",
                    "getFlops"] # more>;

def MatmulOp : Graph_TensorOp<"matmul",
    [Rule<Differentiable>, Rule<Sliceable>, Rule<HasPrecisionRule>,
     ProductKernel<["mayOverwrite"]>, AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Matrix products over equal leading axes, plus a bias";
  let description = [{
    One matrix may have a bias of the result's type, with a value per column or
    per element. The result has the factors' type, or f32.
  }];
  let arguments = (ins Graph_Tensor:$lhs, Graph_Tensor:$rhs,
                       Optional<Graph_Tensor>:$bias,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$workspace);
  let extraClassDeclaration = [{
    int64_t getDepth() { return shapeOf(getLhs()).back(); }
    /// Whether the bias has a value per element.
    bool hasAddend() { return getBias() && rankOf(getBias()) == 2; }
    /// The sum with a much thinner product, as an adapter's is, or null. That
    /// one runs first, and this one's arithmetic hides the reading of it.
    ::mlir::Value buildSumWith(Builder &b, MatmulOp thin);
  }];
}

def DequantizeOp : Graph_TensorOp<"dequantize", [Rule<Kernel, ["isFleeting"]>]> {
  let summary = "The matrix that a quantized variable encodes";
  let arguments = (ins Graph_Tensor:$stored, Encoding:$encoding);
  let assemblyFormat = [{
    $encoding $stored attr-dict `:` functional-type($stored, $result)
  }];
}

class Graph_AttentionOp<string mnemonic, list<Trait> traits>
    : Graph_TensorOp<mnemonic, traits # [Rule<Sliceable>, ProductKernel<>,
                                         AttrSizedOperandSegments]> {
  dag tensors = (ins Graph_Tensor:$query, Graph_Tensor:$key,
                     Graph_Tensor:$value);
  dag options = (ins Optional<Graph_Tensor>:$bias,
                     Optional<Graph_Tensor>:$random_keys,
                     Graph_Real:$scale, UnitAttr:$causal,
                     DefaultValuedAttr<Graph_Real, "0">:$dropout,
                     UnitAttr:$cudnn);
  string formatTail = [{
    (`bias` $bias^)? (`random` $random_keys^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def AttentionOp : Graph_AttentionOp<"attention", [Rule<Differentiable>,
    Rule<Stochastic>, Rule<HasPrecisionRule>]> {
  let summary = "dropout(softmax(scale * query * key' + bias)) * value";
  let description = [{
    Tensors are [batch, position, head, feature]. Consecutive heads of the query
    may share one head of keys and values. The bias is [batch, head, query, key]
    and mostly a broadcast, which is never expanded. A key is hidden when its
    bias is at most -1e30, or with `causal` when it comes after the query. A
    query that sees no key gives zeros, as in PyTorch. Dropout takes one random
    key per batch row and head.
  }];
  let arguments = !con(tensors, options);
  let results = (outs Graph_Tensor:$output, Graph_Tensor:$log_sum_exp);
  let assemblyFormat = "$query `,` $key `,` $value" # formatTail;
}

def AttentionGradOp : Graph_AttentionOp<"attention_grad", []> {
  let summary = "The gradients of attention's query, key and value";
  let arguments = !con(tensors, (ins Graph_Tensor:$output,
      Graph_Tensor:$log_sum_exp, Graph_Tensor:$output_grad), options);
  let results = (outs Graph_Tensor:$query_grad, Graph_Tensor:$key_grad,
                      Graph_Tensor:$value_grad);
  let assemblyFormat = [{
    $query `,` $key `,` $value `,` $output `,` $log_sum_exp `,` $output_grad
  }] # formatTail;
}
