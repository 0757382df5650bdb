include "mlir/Pass/PassBase.td"

class ModulePass<string name> : Pass<"memopt-" # name, "::mlir::ModuleOp">;

def SetTarget : ModulePass<"set-target"> {
  let summary = "Record the target's profile in the module";
  let description = [{
    Later passes read it there, and without one plan for `generic`. Its runtime
    bytes grow by what the libraries of the module's ops will hold.
  }];
  let options = [Option<"target", "target", "std::string", "",
                        "A built-in profile or a file; default: the local GPU">];
}

def SelectParameters : ModulePass<"select-parameters"> {
  let summary = "Choose the trained weights by name";
  let description = [{
    Needs an imported module. With `train` alone, only matching weights are
    trained. Otherwise `freeze` removes weights from those that import chose,
    and `train` then adds weights. A pattern that matches nothing is an error.
  }];
  let options = [ListOption<"train", "train", "std::string", "Globs to train">,
                 ListOption<"freeze", "freeze", "std::string", "Globs to freeze">,
                 ListOption<"exact", "no-quantize", "std::string",
                            "Globs to keep from quantization">];
}

def AttachLoss : ModulePass<"attach-loss"> {
  let summary = "Put a loss on a graph whose first output is logits";
  let description = "Adds an input `labels`, and a new first output `loss`.";
  let options = [Option<"loss", "loss", "std::string", [{"cross-entropy"}],
                        "cross-entropy or mse">];
}

def FindLayers : ModulePass<"find-layers"> {
  let summary = "Mark linear layers and heads, and find exported adapters";
  let description = [{
    Needs an imported module. A head is a linear layer that feeds no other, or
    one that lies after a backbone of numbered blocks. Each pair of `lora_A`
    and `lora_B` that PEFT put in the graph gets a `graph.adapter`.
  }];
}

def InsertLora : ModulePass<"insert-lora"> {
  let summary = "Add a low-rank adapter to linear layers, by module name";
  let description = [{
    Needs the marks of `memopt-find-layers`. A target is the end of a module's
    name, as in PEFT; one that matches no linear layer is an error. In a step with
    its own backward pass, that gets the adapter too, and the factors' gradients
    come from the operands of the weight's.
  }];
  let options = [
    Option<"rank", "rank", "int64_t", "8", "The inner size of each adapter">,
    Option<"alpha", "alpha", "double", "8", "The scale is alpha / rank">,
    Option<"dropout", "dropout", "double", "0", "Of an adapter's input">,
    ListOption<"targets", "targets", "std::string",
               "Modules to adapt; default: all linear layers but heads">,
    Option<"freeze", "freeze", "bool", "true", "Freeze all other weights">];
}

def SimplifyGraph : ModulePass<"simplify-graph"> {
  let summary = "Fold uniform constants, and compute before broadcasting";
  let description = [{
    Guarantees that an elementwise op's layout shows the axes along which it is
    constant, which is how raising tells a padding mask from a dense one. Merges
    equal ops, so it must not run after differentiation. Drops a `stop_gradient`
    where no gradient would flow.
  }];
}

def RaiseComposites : ModulePass<"raise-composites"> {
  let summary = "Recognise norms, softmax, cross-entropy, activations, rotary embeddings and biases";
  let description = [{
    Needs a simplified graph. A raised op keeps less for its gradient than its
    parts would. What is not recognised still runs.
  }];
}

def RaiseAttention : ModulePass<"raise-attention"> {
  let summary = "Recognise attention, and factor its mask";
  let description = [{
    Needs a simplified graph. Recovers the scale, a soft cap, sinks, dropout,
    causality, windows and shared heads. A mask made of those and of per-key terms
    is never expanded; any other becomes a dense bias. Attention with a trained bias stays as primitives.
    In a step with its own backward pass, the gradient is raised with it. Both
    stay as they are unless that pass agrees with finite differences on a row.
  }];
}

def SkipUnreadRows : ModulePass<"skip-unread-rows"> {
  let summary = "Compute only the rows that a slice goes on to read";
  let description = [{
    Needs a raised graph, not yet differentiated. A slice moves up through every
    op that treats its rows apart and has no other reader. So under a classifier
    that reads one token, the last layer runs for that token alone from its
    attention on. Dropout draws what it would have. Weights, indices and batch
    norms stay whole.
  }];
}

def ChooseLayouts : ModulePass<"choose-layouts"> {
  let summary = "Keep channels last between the ops that need them so";
  let description = [{
    Needs a graph not yet differentiated. Import puts transposes around each
    convolution, pool and batch norm. This moves them down through elementwise
    ops, slices and concatenations until they cancel.
  }];
}

def DeriveEntries : ModulePass<"derive-entries"> {
  let summary = "Make the entries train, evaluate and predict";
  let description = [{
    Needs one entry whose first output is a scalar loss. The last two entries
    have no dropout, update no buffer, and take the second operand of a
    `graph.by_mode`. Inputs of indices get their bounds, and the number of labels
    goes to the control block. Scalar outputs named `figure.*` stay with the
    loss, and the others go to `predict`. With `predict-only` any outputs will
    do, and the one entry gives them all.
  }];
  let options = [
    Option<"predictOnly", "predict-only", "bool", "false",
           "Make only the entry predict">];
}

def PackRows : ModulePass<"pack-rows"> {
  let summary = "Lay the rows of a batch end to end, without their padding";
  let description = [{
    Needs derived entries, with inputs of [row, position] that are padded on the
    right. In training and evaluation, all that weights feed is rebuilt on slots
    of tokens, which new inputs describe. What only the loss reads is computed for
    the tokens that have a label. Masks, positions and labels are still worked out
    on the padded inputs. An op that mixes positions is an error that names it,
    unless it picks one token of a row, or is attention, linear attention, a
    selective scan or a causal convolution.
  }];
  let options = [
    Option<"slots", "slots", "int64_t", "0", "For the tokens of a micro-batch">,
    Option<"microBatches", "micro-batches", "int64_t", "1", "On each rank">,
    Option<"ranks", "ranks", "int64_t", "1", "That will share the batch">,
    Option<"usualTurns", "usual-turns", "double", "1",
           "The micro-batches that a usual step runs">,
    Option<"usualTokens", "usual-tokens", "double", "0", "In each of those">,
    Option<"labelShare", "label-share", "double", "1",
           "Of the tokens, those that have a label">,
    Option<"usualLength", "usual-length", "int64_t", "0",
           "Of the row that a token is in">];
}

def SplitRanks : ModulePass<"split-ranks"> {
  let summary = "Give each of several ranks its rows of the batch";
  let description = [{
    Needs derived entries, not yet differentiated. Inputs, and outputs with a
    row for each of the batch's, shrink to a rank's rows. Sums over the batch,
    the loss and the count of labels among them, become sums over the ranks, and
    dropout draws what it would for the whole batch. An op that needs all rows
    gathers them. The target's runtime bytes grow by NCCL's.
  }];
  let options = [Option<"count", "count", "int64_t", "1",
                        "Ranks; must divide the batch">];
}

def FlattenLogits : ModulePass<"flatten-logits"> {
  let summary = "Compute large logits as one matrix that divides into chunks";
  let description = [{
    Needs a raised graph, not yet differentiated. Where a loss or an output
    reads a product that widens more than `rows` rows, views of the result move
    to the product's input, which is padded if no chunk size divides it. On a
    GPU, a loss whose chunks have 512 rows or more gets hidden classes up to a
    multiple of 8, which the fast products need. A step's own backward pass is
    rebuilt on the same rows, and gets no padding.
  }];
  let options = [Option<"rows", "rows", "int64_t", "1024", "The most per chunk">,
                 Option<"batches", "batches", "int64_t", "1",
                        "Pad each of this many micro-batches alike">];
}

def CountHits : ModulePass<"count-hits"> {
  let summary = "Make the entry evaluate count the labels that it gets right";
  let description = [{
    Needs flattened logits. If the entry has one cross-entropy, it gets the
    outputs `hits` and `scored`, whose ratio is the accuracy.
  }];
}

def AssignPrecisions : ModulePass<"assign-precisions"> {
  let summary = "Run products in a 16-bit type";
  let description = [{
    Needs a graph in f32, not yet differentiated. Trained parameters stay
    f32, and products read rounded copies of them; frozen ones are stored in 16
    bits. Sums, losses and whatever mixes with an f32 value stay f32, much as
    under PyTorch's autocast. So do products that no parameter feeds, such as
    the angles of a rotary embedding, products with a weight that shuns the type,
    and ops with a constant outside the type's range, such as a mask's value. In
    f16, squares and quotients stay f32 too. For fp8, the type is bf16.
  }];
  let options = [Option<"precision", "precision", "std::string", "",
                        "bf16, fp16, fp32 or fp8; default: the target's best">];
}

def QuantizeWeights : ModulePass<"quantize-weights"> {
  let summary = "Store the frozen weights of linear layers in 8 or 4 bits";
  let description = [{
    Needs the marks of `memopt-find-layers`, and assigned precisions. Leaves
    embeddings, norms and heads alone, and fails if that leaves nothing. `auto`
    takes weights to int8 and then to nf4 until `saving` bytes are saved.

    A frozen weight that was `shipped` in an encoding keeps it, also under
    `none`, unless it has 8 bits and 4 are asked for. Experts are encoded as one
    matrix, with the rows of one after those of another.
  }];
  let options = [
    Option<"encoding", "encoding", "std::string", [{"nf4"}], "none, int8, nf4 or auto">,
    Option<"doubleQuant", "double-quant", "bool", "true",
           "Store the scales of nf4 in 8 bits">,
    Option<"saving", "saving", "int64_t", "0", "The bytes that auto must save">];
}

def SplitRecurrences : ModulePass<"split-recurrences"> {
  let summary = "Run each recurrence on parts of the batch, one after another";
  let description = [{
    Needs a graph not yet differentiated. This divides the workspace and the
    reserve where a batch norm rules out micro-batches. A recurrence gets the
    most parts that divide its batch, up to the number given.
  }];
  let options = [Option<"parts", "parts", "int64_t", "1", "Parts of the batch">];
}

def DifferentiateLoss : ModulePass<"differentiate-loss"> {
  let summary = "Append the backward pass to the entry train";
  let description = [{
    Guarantees one `graph.gradient` for each trained parameter, and freezes those
    that the loss does not depend on. Where the entry computes in f16, the
    gradients are multiplied by the control block's loss scale. On several
    ranks, each gets a term of the gradient. No tap or custom gradient remains.
    A step keeps its own gradients. What only they read moves from its forward
    pass to its first reader.
  }];
}

def PruneGradients : ModulePass<"prune-gradients"> {
  let summary = "Remove the training work that no trained parameter needs";
  let description = [{
    Takes any training graph, also one written by hand. Guarantees that a frozen
    weight has no gradient, update or optimizer state, and that no op is left
    which served only those: no backward work below the lowest trained weight,
    and no reader that would keep an activation for it.
  }];
}

def MarkFp8Products : ModulePass<"mark-fp8-products"> {
  let summary = "Choose the products that run in FP8";
  let description = [{
    Needs the gradients, in bf16, and no loops, so that every budget gets the same
    choice. Marks the products of `train` by a layer's weight, forward and
    backward, if its sizes are multiples of 16. Adapters, routers, the output head
    and the gradients of weights stay in bf16.
  }];
}

def JoinExpertProducts : ModulePass<"join-expert-products"> {
  let summary = "Give a product of experts its adapter and its encoded weights";
  let description = [{
    Needs the gradients. The sum of two products for the same choices becomes
    one kernel. A quantized weight whose rows are multiples of 32 is decoded
    inside the product, on a CPU and on tensor cores, so no layer of experts is
    ever expanded whole.
  }];
}

def MergeAdapters : ModulePass<"merge-adapters"> {
  let summary = "Add an adapter to its weight as that is expanded";
  let description = [{
    Needs the gradients. A layer and its input's gradient then take one product
    each, with nothing to add. That holds for weights in NF4 or int8, 16-bit
    products on a CPU or on tensor cores, and an adapter without dropout whose
    rank is a multiple of 4 up to 64.
  }];
}

def KeepRoundedWeights : ModulePass<"keep-rounded-weights"> {
  let summary = "Keep trained weights in 16 bits too, so that no step rounds them";
  let description = [{
    Needs the gradients, one GPU, and no loops. Each copy is a variable, which
    `memopt-add-optimizer` writes together with its weight.
  }];
}

def JoinThinProducts : ModulePass<"join-thin-products"> {
  let summary = "Read a large matrix once for all its thin products";
  let description = [{
    The adapters of Q, K and V multiply one input, forward and for their
    gradients, as do those of gate and up. Their thin factors are concatenated,
    and each takes a slice of one product. In the input's gradient, one product
    adds their terms. Needs the loops.
  }];
}

def PairThinProducts : ModulePass<"pair-thin-products"> {
  let summary = "Multiply a large matrix and its transpose in one pass";
  let description = [{
    An adapter's backward pass multiplies a cotangent by a thin weight, and its
    transpose by a thin activation. On tensor cores the two become one kernel,
    up to rank 32. Where the adapter is merged, its input can take that role.
    Needs the loops.
  }];
}

def DeriveGeneration : ModulePass<"derive-generation"> {
  let summary = "Make the entries that generate, from a forward pass of one row";
  let description = [{
    Needs one entry, with its precision, whose first input is the tokens [1,
    length] and whose output is their logits. Any other inputs are the row's
    source. `decode` and `prefill` run single tokens of several rows, and keep
    the keys and values of causal attention in caches, and the states of scans.
    `encode` caches what they need of one row's source. If another op mixes
    positions, the only entry is `reread`, which runs the whole row for one
    token's logits.
  }];
  let options = [
    Option<"rows", "rows", "int64_t", "1", "In the caches, and tokens in decode">,
    Option<"tokens", "tokens", "int64_t", "0", "In prefill; 0 for no such entry">,
    Option<"sources", "sources", "int64_t", "1", "In the caches; rows may share one">];
}

def DecodeInProducts : ModulePass<"decode-in-products"> {
  let summary = "Let a product of few rows read its quantized weight itself";
  let description = [{
    On tensor cores, for at most 32 rows of 16 bits whose depth is a multiple of
    32. There, expanding the weight would take longer than the product.
  }];
}

def SplitBatch : ModulePass<"split-batch"> {
  let summary = "Run forward and backward in a loop over micro-batches";
  let description = [{
    Needs the gradients, and no optimizer yet. What no parameter feeds, such as
    the count of labels, comes before the loop, so the loss keeps its
    normalisation. Gradients are summed in f32. Training in which one row of the
    batch depends on another, as through BatchNorm, is left alone. Packed rows
    have their own micro-batches, and padded ones beside them are cut into parts
    with no more tokens.
  }];
  let options = [Option<"count", "count", "int64_t", "1",
                        "Micro-batches; must divide the batch">];
}

def ChunkLogits : ModulePass<"chunk-logits"> {
  let summary = "Compute logits, their loss and its gradient in a loop over rows";
  let description = [{
    Needs flattened logits, and the gradients if there are any. One loop holds
    forward and backward, unless the gradient depends on the whole loss. Logits
    that are an output are streamed to the host. Logits that something else
    needs whole are left alone.
  }];
  let options = [Option<"rows", "rows", "int64_t", "1024", "The most per chunk">];
}

def ChunkClasses : ModulePass<"chunk-classes"> {
  let summary = "Multiply by a frozen output head in a loop over its classes";
  let description = [{
    Needs the loops over logits. A head on the host then crosses in parts, once
    for each product, and never exists whole on the device.
  }];
  let options = [Option<"parts", "parts", "int64_t", "1", "The most parts">];
}

def ChunkLayers : ModulePass<"chunk-layers"> {
  let summary = "Run MLPs by rows, and attention by groups of heads, in loops";
  let description = [{
    Needs the gradients if there are any. The wide values of an MLP, and queries,
    keys and values, then never exist whole: the gradient is a second loop that
    computes them again. A layer gets the most parts that divide it, up to the
    number given. Beyond one part for each head of keys, a second loop divides
    the heads of queries that share it.

    With `spans`, a loop over rows holds all the work between two attentions.
    Only the residual stream and attention's results are kept for the gradient.
  }];
  let options = [
    Option<"rowParts", "rows", "int64_t", "1", "Parts of the rows">,
    Option<"headParts", "heads", "int64_t", "1", "Groups of heads">,
    Option<"spans", "spans", "bool", "false", "Loop over whole spans">];
}

def ShardState : ModulePass<"shard-state"> {
  let summary = "Sum gradients over the ranks, and divide state among them";
  let description = [{
    Needs the gradients and the loops, and no optimizer yet. From the level
    `optimizer` on, a rank gets only its share of each matrix's gradient, and so
    of its optimizer state. With `gradients`, micro-batches add up those shares
    and no whole gradient. With `parameters`, a rank also stores only its share
    of each matrix, frozen and quantized ones too, and gathers it for use.
  }];
  let options = [
    Option<"level", "level", "std::string", [{"replicated"}],
           "replicated, optimizer, gradients or parameters">,
    Option<"eightBit", "eight-bit", "bool", "false",
           "Cut only between the blocks of 8-bit optimizer state">,
    Option<"keepTables", "keep-tables", "bool", "false",
           "Leave frozen embedding tables whole, for offloading">];
}

def SinkDequantize : ModulePass<"sink-dequantize"> {
  let summary = "Expand a quantized weight anew just before each use";
  let description = "Guarantees that no expanded weight is kept for backward.";
}

def AddOptimizer : ModulePass<"add-optimizer"> {
  let summary = "Turn gradients into updates of the parameters";
  let description = [{
    Replaces each `graph.gradient`. A step that has no label, or whose loss or
    gradients are not finite, changes neither parameters nor their state.
    Without clipping, and unless the loss is scaled, no update depends on the
    gradients of other layers. A gradient that is not finite under a finite loss
    then stops only its own layer's update. The rate, the decay, Adam's betas and
    epsilon, and the norm to clip to are read from the control block. Each
    `memopt.group` of parameters has its own rate and decay there. The gradient
    of one that is `memopt.accumulated` is added to a variable, and the control
    block says whether that starts anew, and whether the update waits.
  }];
  let options = [
    Option<"optimizer", "optimizer", "std::string", [{"adamw"}], "adamw, adamw8bit or sgd">,
    Option<"clip", "clip", "bool", "true", "Clip the gradients' norm">];
}

def DecomposeComposites : ModulePass<"decompose-composites"> {
  let summary = "Expand composites into elementwise ops and simple reductions";
  let description = [{
    Guarantees that each op is a view, a kernel or fusible, and that no reduction
    of long rows is repeated. An outer product becomes elementwise.
  }];
}

def DelayAssignments : ModulePass<"delay-assignments"> {
  let summary = "Update each buffer after its last reader";
  let description = [{
    Needs decomposed ops. A model updates its buffers in the forward pass, and
    the backward pass may still read their old values. Guarantees that no op
    reads a buffer after its assignment.
  }];
}

def RoundProducts : ModulePass<"round-products"> {
  let summary = "Round the factors of marked products to FP8";
  let description = [{
    Needs decomposed ops. The left factor gets a scale for each row, and the weight
    one for all of it. Each reader of the product multiplies it by its row's scale,
    which a fused kernel does at no cost, and every card with FP8 can. A quantized
    weight expands straight to FP8.
  }];
}

def ChooseKernels : ModulePass<"choose-kernels"> {
  let summary = "Choose each op's kernel for the target, and size its workspace";
  let description = [{
    Needs decomposed ops. Attention gets cuDNN's kernel, our tiles or our plain
    one, and its gradient the same. `--memopt-resolve-layouts` stands for this
    pass and the next.
  }];
}

def InsertCopies : ModulePass<"insert-copies"> {
  let summary = "Copy what kernels cannot read in place";
  let description = [{
    Needs chosen kernels. Guarantees that strides express every view, that each
    kernel accepts its operands, that constants are splats or variables, and that
    each output and assignment has a value of its own.
  }];
}

def FuseRegions : ModulePass<"fuse-regions"> {
  let summary = "Group elementwise ops and reductions into kernels";
  let description = [{
    Needs the inserted copies. A group takes in ops until something else needs one
    of its results, so nothing is computed earlier than it was written, and a
    backward op never joins the forward pass. Every value is rounded to its type
    whether it is stored or not.
  }];
}

def BucketCollectives : ModulePass<"bucket-collectives"> {
  let summary = "Place collectives, and merge small ones";
  let description = [{
    Needs fused entries. A weight is gathered just before its first reader, and
    any other collective starts as soon as its operand exists. Neighbours of one
    kind merge until the link's latency matters little.
  }];
}

def HoistUpdates : ModulePass<"hoist-updates"> {
  let summary = "Update each variable as early as its operands and readers allow";
  let description = "Needs fused entries.";
}

def MergeSmallKernels : ModulePass<"merge-small-kernels"> {
  let summary = "Run small fused kernels of one size in one launch";
  let description = [{
    Needs fused entries. On a GPU, such a kernel as the rounding or the update of
    a bias takes far less time than its launch. One that is merged moves up to
    the others, or they move down to it, and together they hold at most 2 MiB.
  }];
}

def SkipUnusedSlots : ModulePass<"skip-unused-slots"> {
  let summary = "Mark the kernels and loops that run only for the slots in use";
  let description = [{
    Needs fused kernels, scheduled or not, and does nothing unless rows are
    packed. Slots past those in use then hold anything, so every sum over slots
    must be marked too. Where one cannot be, nothing in its entry is, and the
    report says so. Buffers keep their offsets, so one plan serves every step.
  }];
}

def SpillParts : ModulePass<"spill-parts"> {
  let summary = "Pass values between loops over rows by way of the host";
  let description = [{
    Needs fused entries. Where only such loops read the result of one, each turn
    spills or fetches its own part, and the whole never is on the device.
  }];
  let options = [Option<"bytes", "bytes", "int64_t", "65536",
                        "The smallest value to move">];
}

def OffloadVariables : ModulePass<"offload-variables"> {
  let summary = "Keep weights, gradients and optimizer state on the host";
  let description = [{
    Needs fused entries. Takes frozen tables first, since only the rows that are
    looked up cross to the device, then optimizer state, and then the trained
    weights, with the sums of their gradients over micro-batches. A weight is
    fetched before its readers. An update fetches what it reads and spills what
    it writes, in slices if that is large.
  }];
  let options = [
    Option<"bytes", "bytes", "int64_t", "0", "The most of those to move">,
    Option<"weights", "weights", "int64_t", "0",
           "The most bytes of other frozen weights to move">,
    Option<"sliceBytes", "slice", "int64_t", "134217728",
           "The most bytes of a variable that one update takes">];
}

def ScheduleKernels : ModulePass<"schedule-kernels"> {
  let summary = "Reorder, recompute and offload until the plan fits a budget";
  let description = [{
    Needs fused entries. If no plan fits, as with a budget of 0, it leaves the
    smallest found. No pass that merges equal ops may follow.
  }];
  let options = [
    Option<"budget", "budget", "int64_t", "0", "Bytes for the whole process">,
    Option<"hostBudget", "host-budget", "int64_t", "0",
           "Bytes on the host, with the variables there">,
    Option<"quick", "quick", "bool", "false", "Search greedily, and no further">];
}

def ShareBuffers : ModulePass<"share-buffers"> {
  let summary = "Give each value an offset in one arena";
  let description = [{
    Needs fused entries, and turns them into the Exec dialect. Values that are
    never live together may share bytes, and a fused kernel may overwrite an
    operand that it is the last to read. With `spare` bytes, a small value's place
    stays free for a while, so that later kernels need not wait for its readers.
  }];
  let options = [Option<"share", "share", "bool", "true",
                        "If false, no two transient values share bytes">,
                 Option<"spare", "spare", "int64_t", "0",
                        "The bytes by which training's values may take more">];
  let dependentDialects = ["::memopt::exec::ExecDialect"];
}

def VerifyPlan : ModulePass<"verify-plan"> {
  let summary = "Check that each launch finds the values that it reads";
  let description = [{
    Replays the writes of each Exec entry over the arena. It shares no code with
    the planner, and trusts nothing that the planner computed.
  }];
}

def VerifyPhase : ModulePass<"verify-phase"> {
  let summary = "Check what a phase of the pipeline guarantees";
  let description = [{
    After `adapt`, there is a target and one entry. After `raise`, that entry has
    no gradient, loop or collective yet. After `train`, each trained parameter has
    one gradient, and no tap is left. After `split`, updates have replaced the
    gradients. After `fuse`, each op is a view, or a kernel that accepts its
    operands. `memopt-verify-plan` closes the last phase, `schedule`.
  }];
  let options = [Option<"phase", "phase", "std::string", "",
                        "adapt, raise, train, split or fuse">];
}
