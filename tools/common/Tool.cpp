#include "Tool.h"

#include "base/Error.h"
#include "base/Files.h"
#include "memopt/Driver/ModuleFile.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Report/ReportPage.h"
#include "memopt/Support/LocalGpu.h"

#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;
namespace cl = llvm::cl;

namespace memopt::tools {
namespace {

void printDiagnostic(Diagnostic &diagnostic) {
  if (const auto place =
          diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
    llvm::errs() << place.getFilename().getValue() << ":" << place.getLine()
                 << ":" << place.getColumn() << ": ";
  const DiagnosticSeverity severity = diagnostic.getSeverity();
  llvm::errs() << (severity == DiagnosticSeverity::Error     ? "error: "
                   : severity == DiagnosticSeverity::Warning ? "warning: "
                                                             : "note: ");
  if (const auto named = dyn_cast<NameLoc>(diagnostic.getLocation()))
    llvm::errs() << "in '" << named.getName().getValue() << "': ";
  llvm::errs() << diagnostic << "\n";
  for (Diagnostic &note : diagnostic.getNotes())
    printDiagnostic(note);
}

/// Whether any of the options is.
bool isGiven(const auto &...options) {
  return (... || (options.getNumOccurrences() > 0));
}

std::optional<Sharding> parseSharding(StringRef name) {
  const std::optional<Sharding> found = findSharding(name);
  if (!found && name != "auto")
    fail("--sharding takes auto, replicated, optimizer, gradients or "
         "parameters, not '",
         name.str(), "'");
  return found;
}

template <typename Printer>
void writeText(const std::string &path, const Printer &print) {
  if (path == "-")
    return print(llvm::outs());
  std::string text;
  llvm::raw_string_ostream stream(text);
  print(stream);
  writeFile(path, text);
}

} // namespace

cl::OptionCategory &getCategory() {
  static cl::OptionCategory category("memopt options");
  return category;
}

ImportFlags::ImportFlags()
    : dimensions(
          "dim",
          cl::desc(
              "The size of a symbolic dimension; a length may have "
              "several, as in seq=32,128 (required for each such dimension)"),
          cl::value_desc("name=size"), cl::cat(getCategory())),
      roundAsDeclared("round-as-declared",
                      cl::desc("Round each result that the model declares as a "
                               "16-bit float, as ONNX's reference does"),
                      cl::cat(getCategory())),
      inputs("inputs",
             cl::desc("The arguments of StableHLO that are the batch (default: "
                      "told by their names, types and uses)"),
             cl::value_desc("glob"), cl::CommaSeparated,
             cl::cat(getCategory())) {}

std::vector<ImportOptions> ImportFlags::parseAll() const {
  std::vector<ImportOptions> all = {
      {{}, roundAsDeclared, {inputs.begin(), inputs.end()}}};
  for (const std::string &text : dimensions) {
    const auto [name, list] = StringRef(text).rsplit('=');
    std::set<int64_t, std::greater<>> sizes;
    for (const StringRef digits : llvm::split(list, ',')) {
      int64_t size = 0;
      if (digits.getAsInteger(10, size) || size <= 0)
        fail("--dim takes a name and a positive size, such as batch=16, not '",
             text, "'");
      sizes.insert(size);
    }
    if (sizes.size() > 1 && all.size() > 1)
      fail("only one --dim can have several sizes");
    all.resize(std::max(all.size(), sizes.size()), ImportOptions(all[0]));
    for (auto [index, each] : llvm::enumerate(all))
      each.dimensions[name.str()] =
          *std::next(sizes.begin(), static_cast<int64_t>(index % sizes.size()));
  }
  return all;
}

ImportOptions ImportFlags::parse() const {
  const std::vector<ImportOptions> all = parseAll();
  if (all.size() > 1)
    fail("a module has one size for each dimension; give several to "
         "memopt-compile, with the ONNX model");
  return all[0];
}

PlanFlags::PlanFlags()
    : budget("budget",
             cl::desc("The most that nvidia-smi may show: a size, or min "
                      "(default: the target's memory)"),
             cl::value_desc("size"), cl::cat(getCategory())),
      report("report",
             cl::desc("Write the memory report to a .json or .html file "
                      "(default: only print it)"),
             cl::value_desc("file"), cl::cat(getCategory())),
      target(
          "target",
          cl::desc("cpu, generic, h100, h200, a10, a100, l4, rtx3060, "
                   "rtx3090, rtx4060ti, rtx4070, rtx4090, rtx5090, t4, "
                   "v100, or a profile from memopt-run --probe (default: "
                   "this machine's GPU, measured at first use; else generic)"),
          cl::cat(getCategory())),
      precision(
          "precision",
          cl::desc("bf16, fp16, fp32 or fp8 (default: the target's best)"),
          cl::cat(getCategory())),
      optimizer("optimizer",
                cl::desc("The optimizer: adamw (default), adamw8bit or sgd"),
                cl::init("adamw"), cl::cat(getCategory())),
      loss("loss",
           cl::desc("cross-entropy or mse, for a model that outputs logits "
                    "(default: the model's own loss)"),
           cl::cat(getCategory())),
      noClip("no-clip",
             cl::desc("Do not clip gradients to norm 1, which saves most of "
                      "their memory"),
             cl::cat(getCategory())),
      train("train",
            cl::desc("Train the weights whose names match (default: the "
                     "model's parameters, or the adapters)"),
            cl::value_desc("glob"), cl::CommaSeparated, cl::cat(getCategory())),
      freeze("freeze",
             cl::desc(
                 "Do not train the weights whose names match (default: none)"),
             cl::value_desc("glob"), cl::CommaSeparated,
             cl::cat(getCategory())),
      loraRank("lora-rank",
               cl::desc("Insert LoRA adapters of this rank, and freeze all but "
                        "--train (default: no adapters)"),
               cl::cat(getCategory())),
      loraAlpha("lora-alpha",
                cl::desc("Scale adapters by alpha / rank (default: the rank)"),
                cl::cat(getCategory())),
      loraDropout("lora-dropout",
                  cl::desc("The dropout of an adapter's input (default: 0)"),
                  cl::init(0), cl::cat(getCategory())),
      loraTargets(
          "lora-targets",
          cl::desc(
              "The modules to adapt (default: all-linear, but for the head)"),
          cl::value_desc("name"), cl::CommaSeparated, cl::cat(getCategory())),
      quantize("quantize",
               cl::desc("How frozen linear layers are stored: none (default), "
                        "int8, nf4, or auto for what the budget needs"),
               cl::init("none"), cl::cat(getCategory())),
      noDoubleQuant("no-double-quant",
                    cl::desc("Keep the scales of nf4 in f32, not in 8 bits"),
                    cl::cat(getCategory())),
      noQuantize("no-quantize",
                 cl::desc("Leave the weights whose names match out of "
                          "--quantize (default: none)"),
                 cl::value_desc("glob"), cl::CommaSeparated,
                 cl::cat(getCategory())),
      hostBudget(
          "host-budget",
          cl::desc("The most host memory to offload to; 0 for none "
                   "(default: most of what is available, or a named target's)"),
          cl::value_desc("size"), cl::cat(getCategory())),
      predict("predict",
              cl::desc("Compile only for memopt-run --predict, which then "
                       "writes every output; needs no loss and no weights"),
              cl::cat(getCategory())),
      gpus("gpus",
           cl::desc("Split the model's batch over this many GPUs (default: 1)"),
           cl::init(1), cl::cat(getCategory())),
      sharding("sharding",
               cl::desc("What the GPUs divide: replicated, optimizer, "
                        "gradients, parameters, or auto (default)"),
               cl::init("auto"), cl::cat(getCategory())),
      rowLengths(
          "row-lengths",
          cl::desc("Lay rows end to end without their padding, and plan "
                   "for rows of these lengths (default: rows stay padded)"),
          cl::value_desc("tokens"), cl::CommaSeparated, cl::cat(getCategory())),
      mostTokens("most-tokens",
                 cl::desc("With --row-lengths, the most tokens in a batch "
                          "(default: as many as when it is padded)"),
                 cl::init(0), cl::cat(getCategory())),
      labelShare("label-share",
                 cl::desc("With --row-lengths, the share of the tokens that "
                          "have a label (default: 1)"),
                 cl::init(1), cl::cat(getCategory())),
      generate(
          "generate",
          cl::desc("Add entries that generate, from the model's forward "
                   "pass over one row of the longest length (default: none)"),
          cl::value_desc("file"), cl::cat(getCategory())),
      generateRows("generate-rows",
                   cl::desc("The most rows that generate at once; fewer if "
                            "their cache does not fit (default: 8)"),
                   cl::init(8), cl::cat(getCategory())) {}

PlanOptions PlanFlags::get() const {
  return {.budget = budget,
          .target = target,
          .precision = precision,
          .optimizer = optimizer,
          .loss = loss,
          .clip = !noClip,
          .train = {train.begin(), train.end()},
          .freeze = {freeze.begin(), freeze.end()},
          .loraRank = isGiven(loraRank) ? std::optional(loraRank.getValue())
                                        : std::nullopt,
          .loraAlpha = isGiven(loraAlpha) ? std::optional(loraAlpha.getValue())
                                          : std::nullopt,
          .loraDropout = loraDropout,
          .loraTargets = {loraTargets.begin(), loraTargets.end()},
          .quantize = quantize,
          .doubleQuant = !noDoubleQuant,
          .noQuantize = {noQuantize.begin(), noQuantize.end()},
          .hostBudget = hostBudget,
          .predictOnly = predict,
          .gpus = gpus,
          .rowLengths = {rowLengths.begin(), rowLengths.end()},
          .mostTokens = mostTokens,
          .labelShare = labelShare,
          .generatedRows = generateRows,
          .sharding = parseSharding(sharding)};
}

bool PlanFlags::isAnyGiven() const {
  return isGiven(budget, target, precision, optimizer, loss, noClip, train,
                 freeze, loraRank, quantize, noDoubleQuant, noQuantize,
                 hostBudget, predict, gpus, sharding, rowLengths, generate);
}

OwningOpRef<ModuleOp> PlanFlags::plan(const std::string &path,
                                      const ImportFlags &importFlags,
                                      MLIRContext &context) const {
  std::vector<OwningOpRef<ModuleOp>> imports;
  for (const ImportOptions &options : importFlags.parseAll())
    imports.push_back(loadModel(path, options, context));
  OwningOpRef<ModuleOp> model = std::move(imports[0]);
  const auto shorter = llvm::map_to_vector(
      llvm::drop_begin(imports), [](const auto &each) { return each.get(); });
  if (predict && !shorter.empty())
    fail("--predict takes one size for each --dim");
  const bool wantsPage = StringRef(report).ends_with_insensitive(".html");
  if (!report.empty() && !wantsPage &&
      !StringRef(report).ends_with_insensitive(".json"))
    fail("--report writes a .json or .html file, not '", report.getValue(),
         "'");
  if (budget.getNumOccurrences() > 0 && budget.empty())
    fail("--budget needs a size, such as 16GiB, or min");
  if (isGiven(hostBudget) && hostBudget.empty())
    fail("--host-budget needs a size, such as 8GiB, or 0");
  if (isGiven(loraAlpha, loraDropout, loraTargets) && !isGiven(loraRank))
    fail("the other LoRA options need --lora-rank");
  if (isGiven(noQuantize) && quantize == "none")
    fail("--no-quantize leaves weights out of --quantize; give that too");
  if (isGiven(mostTokens, labelShare) && !isGiven(rowLengths))
    fail("--most-tokens and --label-share need --row-lengths");
  if (isGiven(rowLengths) && (predict || !shorter.empty()))
    fail("--row-lengths is for training, and takes one size for each --dim");
  if (predict && isGiven(optimizer, loss, noClip))
    fail("--predict trains nothing; leave out --optimizer, --loss and "
         "--no-clip");
  if (isGiven(generateRows) && !isGiven(generate))
    fail("--generate-rows needs --generate");
  std::vector<Footprint> sweep;
  if (!isPlanned(*model)) {
    const OwningOpRef<ModuleOp> generator =
        isGiven(generate) ? loadModel(generate, {}, context) : nullptr;
    if (generator && isPlanned(*generator))
      fail("--generate takes a model that is not planned yet");
    if (target.empty())
      measureLocalGpu(budget.empty() ? std::optional<int64_t>(0)
                      : StringRef(budget).equals_insensitive("min")
                          ? std::nullopt
                          : std::optional(parseSize(budget)));
    PlanOptions options = get();
    options.generator = *generator;
    OwningOpRef<ModuleOp> planned = memopt::plan(*model, options, shorter);
    if (planned && wantsPage)
      sweep = sweepBudgets(*model, get(), measureQuantizationSaving(*planned));
    model = std::move(planned);
  } else if (isAnyGiven()) {
    fail("this module is planned already; leave out the planning options, or "
         "start from the imported model");
  }
  if (!model)
    fail("cannot plan ", std::quoted(path));
  const MemoryReport figures(*model);
  figures.printTable(llvm::errs());
  if (!report.empty())
    writeText(report, [&](raw_ostream &out) {
      if (wantsPage)
        printReportPage(*model, sweep, out);
      else
        figures.printJson(out);
    });
  return model;
}

void parseCommandLine(int argc, char **argv, const char *overview) {
  cl::SetVersionPrinter(
      [](raw_ostream &out) { out << "memopt " MEMOPT_VERSION "\n"; });
  cl::ParseCommandLineOptions(argc, argv, overview);
}

DialectRegistry makeRegistry() {
  DialectRegistry registry;
  registry.insert<exec::ExecDialect, graph::GraphDialect>();
  return registry;
}

bool isOnnx(const std::string &path) {
  // An ONNX file starts with its field 1, a number; no MLIR file starts so.
  return StringRef(path).ends_with_insensitive(".onnx") ||
         (path != "-" && std::filesystem::is_regular_file(path) &&
          MappedFile(path).text().starts_with('\x08'));
}

OwningOpRef<ModuleOp> loadModel(const std::string &path,
                                const ImportOptions &options,
                                MLIRContext &context) {
  if (isOnnx(path)) {
    require(options.inputs.empty(),
            "--inputs applies to StableHLO; an ONNX model names its own");
    return importOnnx(path, options, context);
  }
  if (!options.dimensions.empty())
    fail("--dim applies to an ONNX model; ", std::quoted(path),
         " has its sizes");
  return readModule(path, context, options);
}

void writeModule(ModuleOp module, const std::string &path) {
  // Locations carry the names of the model's parts.
  writeText(path, [&](raw_ostream &out) {
    module.print(out, OpPrintingFlags().enableDebugInfo());
  });
}

int runTool(function_ref<void(MLIRContext &)> work) {
  MLIRContext context(makeRegistry(), MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler(printDiagnostic);
  try {
    work(context);
    return 0;
  } catch (const std::exception &error) {
    llvm::errs() << "error: " << error.what() << "\n";
    return exitStatusOf(error);
  }
}

} // namespace memopt::tools
