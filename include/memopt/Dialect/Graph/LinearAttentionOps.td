// The ops of layers that carry a state along the tokens.

class Graph_ScanOp<string mnemonic, list<Trait> traits = []>
    : Graph_KernelOp<mnemonic, traits # [Rule<Sliceable>,
        Rule<Kernel, ["acceptsLayout", "getLaunches"]>]>;

class Graph_LinearAttentionOp<string mnemonic, list<Trait> traits = []>
    : Graph_ScanOp<mnemonic, traits> {
  dag tensors = (ins Graph_Tensor:$query, Graph_Tensor:$key,
                     Graph_Tensor:$value, Graph_Tensor:$decay,
                     Graph_Tensor:$rate, Graph_Tensor:$state);
  dag options = !con((ins Graph_Real:$scale, UnitAttr:$delta,
      DefaultValuedOptionalAttr<Graph_Int, "0">:$mma_depth,
      DefaultValuedOptionalAttr<Graph_Int, "0">:$shared_bytes), Workspace);
}

def LinearAttentionOp : Graph_LinearAttentionOp<"linear_attention",
    [Rule<Differentiable>, Rule<HasPrecisionRule>]> {
  let summary = "The gated delta rule, or without `delta` Mamba-2's recurrence";
  let description = [{
    Tensors are [batch, position, head, feature], and consecutive heads of values
    may share one head of queries and keys. `decay` and `rate` are [batch,
    position, head]; the decay may also have an axis of key features. Each head's
    state S is [key feature, value feature], in f32, and each token does this:

        S = exp(decay) * S
        S = S + rate * key (value - S' key)'   with `delta`
        S = S + rate * key value'              without
        output = scale * S' query

    A decay of -inf starts a new row. `memopt-choose-kernels` sets `mma_depth`
    and `shared_bytes`, as for attention.
  }];
  let arguments = !con(tensors, options);
  let results = (outs Graph_Tensor:$output, Graph_Tensor:$last_state);
}

def LinearAttentionGradOp : Graph_LinearAttentionOp<"linear_attention_grad"> {
  let summary = "The gradients of linear attention's operands";
  let description = [{
    It computes the states again. Queries and keys get a gradient from each head
    of values, which are left to be added up.
  }];
  let arguments = !con(tensors, (ins Graph_Tensor:$output_grad,
                                     Graph_Tensor:$last_state_grad), options);
  let results = (outs Graph_Tensor:$query_grad, Graph_Tensor:$key_grad,
                      Graph_Tensor:$value_grad, Graph_Tensor:$decay_grad,
                      Graph_Tensor:$rate_grad, Graph_Tensor:$state_grad);
}

defvar CausalTensors = (ins Graph_Tensor:$input, Graph_Tensor:$filter,
                            Graph_Tensor:$bias, Graph_Tensor:$positions);
defvar CausalGradient = !con(CausalTensors,
                             (ins Graph_Tensor:$output_grad, UnitAttr:$silu));

def CausalConvolutionOp : Graph_ScanOp<"causal_convolution",
    [Rule<Differentiable>, Rule<HasPrecisionRule>]> {
  let summary = "A short filter for each channel, over a token and those before";
  let description = [{
    The input is [batch, position, channel] and the filter [channel, tap], whose
    last tap meets the token itself. A token reads at most as many earlier ones
    as its entry of `positions` says, so rows may lie end to end. With `silu`,
    that function follows the bias.
  }];
  let arguments = !con(CausalTensors, (ins UnitAttr:$silu));
}

def CausalConvolutionGradOp : Graph_ScanOp<"causal_convolution_grad"> {
  let summary = "The gradient of a causal convolution's input";
  let arguments = CausalGradient;
}

def CausalFilterGradOp : Graph_ScanOp<"causal_filter_grad"> {
  let summary = "The gradients of a causal convolution's filter and bias";
  let arguments = !con(CausalGradient, Workspace);
  let results = (outs Graph_Tensor:$filter_grad, Graph_Tensor:$bias_grad);
}

defvar SelectiveTensors = (ins Graph_Tensor:$input, Graph_Tensor:$step,
                               Graph_Tensor:$key, Graph_Tensor:$query,
                               Graph_Tensor:$decay, Graph_Tensor:$positions);

def SelectiveScanOp : Graph_ScanOp<"selective_scan",
    [Rule<Differentiable>, Rule<HasPrecisionRule>]> {
  let summary = "Mamba's recurrence, in which each number has its own decay";
  let description = [{
    The input and its steps are [batch, position, channel], keys and queries
    [batch, position, feature], and decays [channel, feature]. Each channel's
    state h is in f32, and is cleared before a token whose position is 0:

        h = exp(step * decay) * h + step * input * key
        result = h . query
  }];
  let arguments = SelectiveTensors;
}

def SelectiveScanGradOp : Graph_ScanOp<"selective_scan_grad"> {
  let summary = "The gradients of a selective scan; that of its decays by row";
  let arguments = !con(SelectiveTensors, (ins Graph_Tensor:$output_grad),
                       Workspace);
  let results = (outs Graph_Tensor:$input_grad, Graph_Tensor:$step_grad,
                      Graph_Tensor:$key_grad, Graph_Tensor:$query_grad,
                      Graph_Tensor:$decay_grad);
}
