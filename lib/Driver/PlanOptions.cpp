#include "memopt/Driver/Pipeline.h"

#include "base/Error.h"

#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;

namespace memopt {

std::string describeOptions(const PlanOptions &options) {
  std::string text =
      options.predictOnly ? "--predict" : "--optimizer=" + options.optimizer;
  const auto add = [&](StringRef flag, ArrayRef<std::string> values) {
    for (const std::string &value : values)
      if (!value.empty())
        text += concat(" --", flag.str(), "=", value);
  };
  add("precision", options.precision);
  add("loss", options.loss);
  add("freeze", options.freeze);
  add("train", options.train);
  if (const std::optional<int64_t> rank = options.loraRank)
    text += concat(" --lora-rank=", *rank,
                   " --lora-alpha=", options.loraAlpha.value_or(*rank),
                   " --lora-dropout=", options.loraDropout);
  add("lora-targets", options.loraTargets);
  if (options.quantize != "none")
    add("quantize", options.quantize);
  add("no-quantize", options.noQuantize);
  if (options.gpus > 1)
    text += concat(" --gpus=", options.gpus);
  text += options.doubleQuant ? "" : " --no-double-quant";
  return options.clip ? text : text + " --no-clip";
}

int64_t parseSize(StringRef text, int64_t least) {
  const StringRef trimmed = text.trim();
  const StringRef digits =
      trimmed.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  const std::string unit = trimmed.drop_front(digits.size()).trim().lower();
  double amount = 0;
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  for (const auto [index, letter] : llvm::enumerate(StringRef("kmgt"))) {
    if (unit == concat(letter) || unit == concat(letter, "i") ||
        unit == concat(letter, "ib"))
      scale = std::pow(1024, index + 1);
    else if (unit == concat(letter, "b"))
      scale = std::pow(1000, index + 1);
  }
  if (digits.getAsDouble(amount) ||
      !(scale > 0 && amount * scale >= static_cast<double>(least) &&
        amount * scale < 1e18))
    fail("'", text.str(),
         "' is not a size, such as 16GiB, 16 GB, 1.5g or 800MiB");
  return static_cast<int64_t>(amount * scale);
}

} // namespace memopt
