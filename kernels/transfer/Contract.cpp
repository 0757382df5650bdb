// Moving values to the host and between ranks. Their rules depend on the arenas
// and the ranks, so the program's verifier has those.

#include "kernels/Contract.h"

namespace memopt::kernels::transfer {
namespace {

/// It runs beside other launches.
void hideBytes(const Launch &, Work &work) { work = {}; }

int64_t countCopied(const Launch &launch) {
  return countElements(launch.inputs[0]->shape);
}

} // namespace

std::vector<Contract> listContracts() {
  std::vector<Contract> all = {
      {.name = kAwait,
       .inputs = {{"ends", Arity::Many}},
       .amendWork = hideBytes},
      {.name = kEmit,
       .inputs = {{"part"}},
       .attributes = {{"port", AttributeKind::Integer}}}};
  for (const std::string_view copy : {kSpill, kFetch})
    all.push_back({.name = copy,
                   .inputs = {{"source"}},
                   .outputs = {{"result"}},
                   .amendWork = hideBytes,
                   .measureLeading = countCopied});
  for (const std::string_view collective :
       {kAllReduce, kReduceScatter, kAllGather})
    all.push_back({.name = collective,
                   .inputs = {{"inputs", Arity::Many}},
                   .outputs = {{"outputs", Arity::Many}},
                   .amendWork = hideBytes});
  return all;
}

} // namespace memopt::kernels::transfer
