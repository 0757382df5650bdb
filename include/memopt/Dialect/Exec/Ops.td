include "memopt/Dialect/Graph/Base.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::memopt::exec";
  let summary = "A planned step: launches in order, on slices of one arena";
  let description = [{
    Every buffer holds one value: it is written once, and keeps its own name
    even where it shares bytes with another. So the plan still says what each
    launch means to read, and a checker can tell whether that is still there.
    A loop may also fill an outer buffer in parts, or update it in place.
  }];
  let dependentDialects = ["::memopt::graph::GraphDialect"];
}

class Exec_Op<string mnemonic, list<Trait> traits = []>
    : Op<Exec_Dialect, mnemonic, traits>;

def EntryOp : Exec_Op<"entry", [Symbol, IsolatedFromAbove, NoTerminator,
    SingleBlock, NoRegionArguments, HasParent<"::mlir::ModuleOp">]> {
  let summary = "The launches of one entry";
  let arguments = (ins SymbolNameAttr:$sym_name);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $contents";
}

def PlaceOp : Exec_Op<"place", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Where a variable lies in the persistent region";
  let arguments = (ins FlatSymbolRefAttr:$variable, Graph_Int:$offset);
  let assemblyFormat = "$variable `at` $offset attr-dict";
}

def BufferOp : Exec_Op<"buffer"> {
  let summary = "The bytes of the arena that hold one value";
  let description = [{
    `category` is a row of the memory table. A buffer of a `variable` holds its
    value at the start of the entry, or its new one if a launch writes it.
    The offset of one that is `on_host` counts in the host's arena.
  }];
  let arguments = (ins StrAttr:$category, Graph_Int:$offset,
                       OptionalAttr<FlatSymbolRefAttr>:$variable,
                       UnitAttr:$on_host);
  let results = (outs MemRefRankOf<[I8], [1]>:$result);
  let assemblyFormat = [{
    $category `at` $offset (`of` $variable^)? attr-dict `:` type($result)
  }];
  let extraClassDeclaration = [{
    int64_t getSize() { return getType().getDimSize(0); }
  }];
}

def ViewOp : Exec_Op<"view"> {
  let summary = "A strided tensor in a buffer; without one, in 0, 1, 2, ...";
  let description = [{
    Each turn of the innermost loop adds `step` to the offset, and each rank
    before this one adds `rank_step`.
  }];
  let arguments = (ins Optional<MemRefRankOf<[I8], [1]>>:$buffer,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$step,
                       DefaultValuedOptionalAttr<Graph_Int, "0">:$rank_step);
  let results = (outs AnyStaticShapeMemRef:$result);
  let assemblyFormat = [{
    ($buffer^ `:` type($buffer) `as`)? type($result) attr-dict
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Null for the index sequence.
    BufferOp getStorage();
  }];
}

def InputOp : Exec_Op<"input", [HasParent<"EntryOp">]> {
  let summary = "The host fills this view before the entry starts";
  let arguments = (ins StrAttr:$name, AnyStaticShapeMemRef:$view,
                       OptionalAttr<Graph_Int>:$limit,
                       OptionalAttr<Graph_Int>:$ignored,
                       OptionalAttr<Graph_Int>:$most_nonzero);
  let assemblyFormat = "$name $view attr-dict `:` type($view)";
  let hasVerifier = 1;
}

def OutputOp : Exec_Op<"output", [HasParent<"EntryOp">]> {
  let summary = "The host reads this view after the entry ends";
  let arguments = (ins StrAttr:$name, AnyStaticShapeMemRef:$view);
  let assemblyFormat = "$name $view attr-dict `:` type($view)";
  let hasVerifier = 1;
}

def StreamOp : Exec_Op<"stream", [HasParent<"EntryOp">]> {
  let summary = "An output whose parts `emit` launches hand to the host";
  let arguments = (ins StrAttr:$name, TypeAttrOf<AnyStaticShapeTensor>:$type);
  let assemblyFormat = "$name `:` $type attr-dict";
}

def LoopOp : Exec_Op<"loop",
    [NoTerminator, SingleBlock, NoRegionArguments,
    ParentOneOf<["EntryOp", "LoopOp"]>]> {
  let summary = "Runs its launches `count` times";
  let description = "With an `extent`, only the turns that have slots in use.";
  let arguments = (ins ConfinedAttr<Graph_Int, [IntPositive]>:$count,
                       OptionalAttr<LoopKind>:$over,
                       OptionalAttr<ExtentAttr>:$extent);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = "$count (`over` $over^)? attr-dict-with-keyword $contents";
}

def LaunchOp : Exec_Op<"launch", [AttrSizedOperandSegments, IsolatedFromAbove]> {
  let summary = "Runs one kernel; a fused one carries its scalar body";
  let description = [{
    `names` has the contract's name for each input and output, and `options` its
    attributes. A library's call may make several `launches`, and a collective
    has the bytes `sent` by each rank. One with an `extent` is shortened.
  }];
  let arguments = (ins StrAttr:$kernel,
                       Variadic<AnyStaticShapeMemRef>:$inputs,
                       Variadic<AnyStaticShapeMemRef>:$outputs,
                       Optional<AnyStaticShapeMemRef>:$workspace,
                       DictionaryAttr:$options, F64Attr:$seconds,
                       UnitAttr:$recomputed, OptionalAttr<StrArrayAttr>:$names,
                       DefaultValuedOptionalAttr<Graph_Int, "1">:$launches,
                       OptionalAttr<Graph_Int>:$sent,
                       OptionalAttr<ExtentAttr>:$extent);
  let regions = (region MaxSizedRegion<1>:$scalars);
  let assemblyFormat = [{
    $kernel $options `ins` `(` $inputs `)` `outs` `(` $outputs `)`
    (`workspace` `(` $workspace^ `)`)? attr-dict-with-keyword
    `:` type(operands) ($scalars^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Takes the names and the attributes of a launch.
    void describeAs(const ::memopt::Launch &launch);
    /// The reverse, with views that have only their names.
    ::memopt::Launch describe();
    /// The input of that name, or null.
    ::mlir::Value findInput(::llvm::StringRef name);
  }];
}
