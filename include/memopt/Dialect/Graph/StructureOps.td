// Entries, the state that they share, and where values come from and go to.

def VariableRole : Graph_Enum<"VariableRole", [
  ["Trained", "trained"], ["Frozen", "frozen"], ["Buffer", "buffer"],
  ["Constant", "constant"], ["Optimizer", "optimizer"], ["Control", "control"],
  ["Cache", "cache"], ["Rounded", "rounded"]]>;

def Layer : Graph_Enum<"Layer", [
  ["Linear", "linear"], ["Vocabulary", "vocabulary"], ["Head", "head"]]>;

// The 16-bit types in place of which a weight keeps f32.
def Shunned : Graph_Enum<"Shunned", [["F16", "f16"], ["Both", "both"]]>;

def VariableOp : Graph_Op<"variable", [Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "A tensor that lasts from step to step";
  let description = [{
    A weight's bytes never enter the IR: `file`, `offset` and `stored` say where
    the imported model has them, and `fingerprint` shows if they change. A
    constant holds `value`. Optimizer state and control scalars start filled with
    `initial`. A buffer that is `saved` goes into the file of trained weights.
    A cache lasts only from one entry of generation to the next. A trained weight
    may have a `rounded` copy, named "rounded/" and its own name.

    `aliases` are the other names of a tied weight. `layer` marks the weight of
    a linear layer: an inner one, the one that scores the vocabulary, or a task
    head, whose bias is marked too. It is [outputs, inputs] unless `transposed`.
    A quantized weight is the bytes that encode a `matrix` of [outputs, inputs],
    or of [experts, outputs, inputs], with a `grouping` as in Quantization.h.
    Until then, `shipped` is the encoding that a weight's checkpoint has.
    A weight stays f32, with its products, under a 16-bit type that it `shuns`.
    One that is `exact` keeps the encoding that it came in.

    A weight that is `part_of` a tensor in files of weights is the `part`-th run
    of the elements of that one, whose shape is `stack`.

    Only gathers, fetches and spills may touch a variable that is `on_host`.
    One with a `whole` shape is sharded: each rank holds a run of its elements.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, VariableRole:$role,
                       TypeAttrOf<Graph_Tensor>:$type,
                       OptionalAttr<StrAttr>:$file,
                       OptionalAttr<Graph_Int>:$offset,
                       OptionalAttr<TypeAttr>:$stored,
                       OptionalAttr<Graph_Int>:$fingerprint,
                       OptionalAttr<ElementsAttr>:$value,
                       OptionalAttr<Graph_Real>:$initial,
                       OptionalAttr<StrArrayAttr>:$aliases,
                       OptionalAttr<Layer>:$layer, UnitAttr:$transposed,
                       OptionalAttr<Encoding>:$encoding,
                       OptionalAttr<DenseI64ArrayAttr>:$matrix,
                       UnitAttr:$on_host,
                       OptionalAttr<DenseI64ArrayAttr>:$whole,
                       UnitAttr:$saved, OptionalAttr<Shunned>:$shuns,
                       OptionalAttr<Encoding>:$shipped,
                       DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$grouping,
                       OptionalAttr<StrAttr>:$part_of,
                       DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$stack,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$part,
                       UnitAttr:$exact);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name,
                                 "VariableRole":$role, "::mlir::Type":$type)>];
  let extraClassDeclaration = [{
    bool isParameter() { return getRole() <= VariableRole::Frozen; }
    /// Its type on all ranks together.
    ::mlir::RankedTensorType getWholeType();
    /// The number of values, which quantization does not change.
    int64_t countValues();
  }];
  let assemblyFormat = [{
    $role $sym_name `:` $type (`layer` $layer^)? (`as` $encoding^)?
    (`shuns` $shuns^)? (`shipped` $shipped^)? attr-dict
  }];
  let hasVerifier = 1;
}

def AdapterOp : Graph_Op<"adapter",
    [HasParent<"::mlir::ModuleOp">, Rule<SymbolUserOpInterface>]> {
  let summary = "Notes that a layer's weight acts as weight + scale * up * down";
  let description = [{
    The entries hold the arithmetic. This is what saving and merging need.
  }];
  let arguments = (ins StrAttr:$path, FlatSymbolRefAttr:$weight,
                       FlatSymbolRefAttr:$down, FlatSymbolRefAttr:$up,
                       Graph_Real:$scale, Graph_Real:$dropout);
  let assemblyFormat = "$path $weight `+` $up `*` $down attr-dict";
}

def EntryOp : Graph_Op<"entry", [Symbol, IsolatedFromAbove, NoTerminator,
    SingleBlock, NoRegionArguments, HasParent<"::mlir::ModuleOp">]> {
  let summary = "One thing that a program can do with a batch";
  let arguments = (ins SymbolNameAttr:$sym_name);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $contents";
}

def InputOp : Graph_Op<"input", [Pure]> {
  let summary = "A tensor of the batch";
  let description = [{
    Where the tensor holds indices, `limit` bounds them. Where it holds only
    labels, `ignored` is the one that the loss leaves out. Where it marks
    positions, `most_nonzero` bounds their number in a row.
  }];
  let arguments = (ins StrAttr:$name, OptionalAttr<Graph_Int>:$limit,
                       OptionalAttr<Graph_Int>:$ignored,
                       DefaultValuedOptionalAttr<Graph_Int, "-1">:$most_nonzero);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def OutputOp : Graph_Op<"output"> {
  let summary = "A tensor that the host reads after the entry";
  let arguments = (ins StrAttr:$name, Graph_Tensor:$value);
  let assemblyFormat = "$name $value attr-dict `:` type($value)";
}

def ReadOp : Graph_Op<"read", [Pure, Rule<SymbolUserOpInterface>]> {
  let summary = "A variable's value at the start of the entry";
  let arguments = (ins FlatSymbolRefAttr:$variable);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$variable attr-dict `:` type($result)";
}

class Graph_VariableUse<string mnemonic>
    : Graph_Op<mnemonic, [Rule<SymbolUserOpInterface>]> {
  let arguments = (ins FlatSymbolRefAttr:$variable, Graph_Tensor:$value);
  let assemblyFormat = "$variable `,` $value attr-dict `:` type($value)";
}

def AssignOp : Graph_VariableUse<"assign"> {
  let summary = "A variable's value at the end of the entry";
  let description = [{
    The value is computed straight into the variable, so every other reader of
    the variable must come before the op that computes it.
  }];
}

def GradientOp : Graph_VariableUse<"gradient"> {
  let summary = "A parameter's gradient, waiting for the optimizer";
  let description = [{
    With `share`, the value is this rank's run of it. An imported model that has
    such ops is a step with its own backward pass, and is not differentiated.
  }];
  let arguments = (ins FlatSymbolRefAttr:$variable, Graph_Tensor:$value,
                       UnitAttr:$share);
}

def ConstantOp : Graph_Op<"constant", [Pure, Rule<Evaluable>,
                                       AllTypesMatch<["value", "result"]>]> {
  let summary = "A tensor known at compile time; a splat takes no memory";
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "attr-dict $value";
  let hasVerifier = 1;
}

def IotaOp : Graph_Op<"iota", [Pure, Rule<Evaluable>]> {
  let summary = "Each element's row-major position; takes no memory";
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 1;
}
