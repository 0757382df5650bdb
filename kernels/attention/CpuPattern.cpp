#include "kernels/attention/CpuPattern.h"

#include <algorithm>
#include <cmath>

namespace memopt::cpu {

std::vector<BatchRow> listRows(const Call &call, const AttentionForm &form) {
  std::vector<BatchRow> rows;
  std::vector<int64_t> spans(2 * form.batch);
  const int64_t used = call.shorten(form.slots);
  for (int64_t group = 0; group < form.groups; ++group) {
    if (!form.isPacked()) {
      rows.push_back({group, group, 0, form.queries, form.keys});
      continue;
    }
    call.inputs[form.spans].load(group * std::ssize(spans), std::ssize(spans),
                                 spans.data(), DType::I64);
    int64_t offset = 0;
    for (int64_t span = 0; span < form.batch; ++span) {
      const int64_t length = std::clamp<int64_t>(
          spans[2 * span + 1], 0, std::min(form.queries, used - offset));
      if (length > 0)
        rows.push_back({std::clamp<int64_t>(spans[2 * span], 0, form.batch - 1),
                        group, offset, length, length});
      offset += length;
    }
    rows.push_back({0, group, offset, used - offset, 0});
  }
  return rows;
}

QueryBlock::QueryBlock(const Call &call, const AttentionForm &form,
                       const BatchRow &row, int64_t head, int64_t first,
                       int64_t count)
    : head(head), first(first), call(call), form(form), keys(row.keys),
      headIndex(row.index * form.heads + head) {
  if (form.blocks >= 0) {
    std::vector<int32_t> listings = countListings(first);
    for (int64_t query = (first / form.blockSize + 1) * form.blockSize;
         query < first + count; query += form.blockSize)
      std::ranges::transform(listings, countListings(query), listings.begin(),
                             std::plus());
    for (int64_t block = 0; block < std::ssize(listings); ++block)
      if (listings[block] > 0)
        addKeys(block * form.blockSize, (block + 1) * form.blockSize);
  } else if (form.window > 0) {
    addKeys(
        first - form.window,
        std::min(first + count + (form.causal ? 0 : form.ahead), form.queries));
    addKeys(form.queries, form.keys);
  } else {
    addKeys(0, form.causal ? first + count : form.keys);
  }
}

void QueryBlock::addKeys(int64_t begin, int64_t end) {
  begin = std::max<int64_t>(begin, 0);
  const int64_t count = std::min(end, keys) - begin;
  if (count <= 0)
    return;
  if (runs.empty() || runs.back().first + runs.back().count != begin)
    runs.push_back({begin, 0, columns});
  runs.back().count += count;
  columns += count;
}

/// How often the list of a query's block names each block of keys.
std::vector<int32_t> QueryBlock::countListings(int64_t query) const {
  std::vector<int32_t> list(form.listLength);
  const int64_t lists = ceilDiv(form.queries, form.blockSize);
  call.inputs[form.blocks].load((headIndex * lists + query / form.blockSize) *
                                    form.listLength,
                                form.listLength, list.data(), DType::I32);
  std::vector listings(ceilDiv(form.keys, form.blockSize),
                       static_cast<int32_t>(std::ranges::count(
                           list, AttentionForm::kEveryBlock)));
  for (const int32_t block : list)
    if (block >= 0 && block < std::ssize(listings))
      ++listings[block];
  return listings;
}

void QueryBlock::addBiases(const Matrix &scores) const {
  std::vector<float> biases(columns);
  std::vector<int32_t> listings;
  for (int64_t row = 0; row < scores.rows; ++row) {
    const int64_t query = first + row;
    if (form.blocks >= 0 && (row == 0 || query % form.blockSize == 0))
      listings = countListings(query);
    for (const KeyRun &run : runs) {
      if (form.bias >= 0)
        call.inputs[form.bias].load(
            (headIndex * form.queries + query) * form.keys + run.first,
            run.count, biases.data(), DType::F32);
      float *line = scores.row(row) + run.column;
      for (int64_t index = 0; index < run.count; ++index) {
        const int64_t key = run.first + index;
        const int32_t times =
            listings.empty() ? 1 : listings[key / form.blockSize];
        const bool isFar =
            form.window > 0 && key < form.queries &&
            (query - key > form.window || key - query > form.ahead);
        if (times == 0 || isFar || (form.causal && key > query) ||
            biases[index] <= kHiddenBias)
          line[index] = kHidden;
        else
          line[index] += biases[index] +
                         (times > 1 ? std::log(static_cast<float>(times)) : 0);
      }
    }
  }
}

} // namespace memopt::cpu
