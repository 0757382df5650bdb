// Reads a file as weights and as data or, if it is JSON, as an index of shards.

#include "Tensors.h"

using namespace memopt;
using namespace memopt::fuzz;

static void readWeights(const std::string &path) {
  static const Program program = loadFixture();
  const NamedWeights weights(path, program);
  for (const auto &variable : program.variables)
    if (const StoredTensor *tensor = weights.find(*variable))
      readFloats(weights.read(*tensor, *variable),
                 countElements(modelShapeOf(*variable)));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t maxSize,
                               unsigned seed) {
  return mutateTensors(data, size, maxSize, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const std::string_view bytes = asText(data, size);
  if (bytes.starts_with("{\"")) {
    static const std::filesystem::path shard = writeScratch(
        "shard", MappedFile(findFixture("weights.safetensors")).text());
    // The fault may be a shard's.
    accepts(shard.parent_path(),
            [&] { readWeights(writeScratch("index.json", bytes)); });
    return 0;
  }
  const std::string path = writeScratch("tensors.safetensors", bytes);
  // These two have the same names for their tensors.
  for (const char *method : {"awq", "gptq"}) {
    writeScratch("config.json",
                 concat(R"({"quantization_config": {"quant_method": ")", method,
                        R"(", "group_size": 6}})"));
    accepts(path, [&] { readWeights(path); });
  }
  accepts(path, [&] {
    Dataset dataset(path);
    getSession().evaluate(dataset);
  });
  return 0;
}
