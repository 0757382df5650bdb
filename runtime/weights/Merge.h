#ifndef MEMOPT_WEIGHTS_MERGE_H
#define MEMOPT_WEIGHTS_MERGE_H

#include "weights/WeightSource.h"

namespace memopt {

/// Writes a plain transformers checkpoint, in f32, with the adapters added to
/// their weights. A quantized weight is written as training saw it, since the
/// adapter has learned to make up for its errors. This needs no device.
void mergeAdapter(const Program &program, WeightSource &source,
                  const std::filesystem::path &folder);

} // namespace memopt

#endif
