// Running work in parts, so that its large values never exist whole.

def LoopOp : Graph_Op<"loop",
    [RecursiveMemoryEffects, IsolatedFromAbove, SingleBlock,
     ParentOneOf<["EntryOp", "LoopOp"]>, Rule<Kernel, ["acceptsLayout"]>,
     Rule<Sequential>]> {
  let summary = "Runs its body `count` times";
  let description = [{
    The body's arguments are the operands, and then the running values of the
    first `sums` results, which start at zero. It ends by giving their next
    values, and then its part of each other result; parts lie one after another.
  }];
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, Graph_Int:$count,
                       Graph_Int:$sums, OptionalAttr<LoopKind>:$over);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = [{
    (`over` $over^)? $inputs attr-dict-with-keyword
    `:` functional-type($inputs, $outputs) $contents
  }];
  let hasRegionVerifier = 1;
}

def NextOp : Graph_Op<"next", [Pure, Terminator, HasParent<"LoopOp">]> {
  let summary = "What one turn of a loop gives";
  let arguments = (ins Variadic<Graph_Tensor>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def PartOp : Graph_TensorOp<"part",
    [Rule<ViewLike>, SameOperandsAndResultElementType, HasParent<"LoopOp">]> {
  let summary = "This turn's run of one axis, which the turns share equally";
  let arguments = (ins Graph_Tensor:$source, Graph_Int:$axis);
}

def StreamOp : Graph_Op<"stream", [HasParent<"EntryOp">]> {
  let summary = "An output that reaches the host in parts";
  let description = "Elements that are emitted past its end are dropped.";
  let arguments = (ins StrAttr:$name, TypeAttrOf<Graph_Tensor>:$type);
  let assemblyFormat = "$name `:` $type attr-dict";
}

def EmitOp : Graph_Op<"emit", [Rule<Kernel, ["isRepeatable"]>]> {
  let summary = "Hands over the next part of the entry's stream number `port`";
  let arguments = (ins Graph_Tensor:$part, Graph_Int:$port);
  let assemblyFormat = "$part attr-dict `:` type($part)";
}
