// Mixtures of experts. Rows stay in the order of their tokens, and only the
// kernels sort them, so that to every pass these are ordinary layers.

class Graph_ExpertOp<string mnemonic, list<Trait> traits>
    : Graph_KernelOp<mnemonic, traits # [Rule<Sliceable>,
                                         Rule<Kernel, ["acceptsLayout"]>]> {
  dag factors = (ins Graph_Tensor:$lhs, Graph_Tensor:$rhs,
                     Graph_Tensor:$choices);
  dag options = !con((ins Graph_Int:$experts, UnitAttr:$warp_groups,
      DefaultValuedOptionalAttr<Graph_Int, "0">:$mma_depth,
      DefaultValuedOptionalAttr<Graph_Int, "0">:$shared_bytes), Workspace);
}

def ExpertMatmulOp : Graph_ExpertOp<"expert_matmul", [Rule<Differentiable>,
    Rule<HasPrecisionRule>, AttrSizedOperandSegments]> {
  let summary = "Multiplies each row by the matrix of the expert that it chose";
  let description = [{
    `choices` is [token, choice], `lhs` is [token, choice, depth], `rhs` is
    [expert, depth, column], and `bias` is [expert, column]. A choice that names
    no expert gives zeros.

    `memopt-join-expert-products` may add the product of two thin factors, and
    may give `rhs` as the bytes of an `encoding`. Those hold [expert * column,
    depth], or [expert * depth, column] if `reversed`. It has no gradient then.

    `memopt-choose-kernels` sets `mma_depth`, `warp_groups` and `shared_bytes`, as
    for attention.
  }];
  let arguments = !con(factors, (ins Optional<Graph_Tensor>:$bias,
      Optional<Graph_Tensor>:$thin_lhs, Optional<Graph_Tensor>:$thin_rhs),
      options, (ins OptionalAttr<Encoding>:$encoding, UnitAttr:$reversed,
      DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$grouping));
  let builders = [OpBuilder<(ins "::mlir::Value":$lhs, "::mlir::Value":$rhs,
      "::mlir::Value":$choices, CArg<"::mlir::Value", "{}">:$bias)>];
  let assemblyFormat = [{
    $lhs `,` $rhs `,` $choices (`bias` $bias^)?
    (`thin` $thin_lhs^ `,` $thin_rhs)? (`from` $encoding^)?
    attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    int64_t getDepth() { return shapeOf(getLhs()).back(); }
  }];
}

def ExpertOuterOp : Graph_ExpertOp<"expert_outer", []> {
  let summary = "For each expert, lhs' * rhs over the rows that chose it";
  let description = [{
    Both are [token, choice, feature]. The result has their type, or f32.
  }];
  let arguments = !con(factors, options);
}
