#include "train/Dataset.h"
#include "base/Error.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace memopt {
namespace {

constexpr int64_t kStoredRows = 7;
constexpr int64_t kStoredWidth = 1 << 20;

int32_t valueAt(int64_t row, int64_t column) {
  return static_cast<int32_t>(row * kStoredWidth + column);
}

/// Its batches are large enough for several threads.
class LargeRows : public testing::Test {
protected:
  void SetUp() override {
    std::vector<int32_t> values;
    for (int64_t row = 0; row < kStoredRows; ++row)
      for (int64_t column = 0; column < kStoredWidth; ++column)
        values.push_back(valueAt(row, column));
    std::string bytes = makeSafetensorsHeader(
        {{"x", DType::I32, {kStoredRows, kStoredWidth}}}, {});
    bytes.append(reinterpret_cast<const char *>(values.data()),
                 values.size() * sizeof(int32_t));
    writeFile(path, bytes);
  }
  void TearDown() override { remove(path); }

  /// Both ways of gathering must give `expected`, where -1 is an ignored row.
  template <typename Element>
  void expectRows(DType type, int64_t width, bool isLabel, int64_t rank,
                  const std::vector<int64_t> &expected) const {
    Port port;
    port.name = "x";
    port.view = std::make_unique<View>();
    port.view->dtype = type;
    port.view->shape = {std::ssize(expected), width};
    if (isLabel)
      port.ignored = -100;
    std::vector<Element> right;
    for (const int64_t row : expected)
      for (int64_t column = 0; column < width; ++column)
        right.push_back(row < 0 ? -100 : valueAt(row, column));

    const Dataset dataset(path);
    const std::vector<int64_t> selected = {6, 2, 5, 0, 3, 1, 4};
    std::vector<Element> whole(right.size());
    dataset.gatherInto(port, selected, rank,
                       std::as_writable_bytes(std::span(whole)));
    EXPECT_TRUE(whole == right);
    std::vector<Element> pieces(right.size());
    dataset.gather(port, selected, rank, [&](int64_t offset, auto piece) {
      std::ranges::copy(
          piece, std::as_writable_bytes(std::span(pieces)).begin() + offset);
    });
    EXPECT_TRUE(pieces == right);
  }

  std::filesystem::path path = concat(testing::TempDir(), "rows-", getpid());
};

TEST_F(LargeRows, KeepTheirOrder) {
  expectRows<int32_t>(DType::I32, kStoredWidth, false, 0, {6, 2, 5, 0, 3});
}

TEST_F(LargeRows, RepeatToFillTheLastRanksBatch) {
  expectRows<int32_t>(DType::I32, kStoredWidth, false, 1, {1, 4, 6, 2, 5});
}

TEST_F(LargeRows, AreConvertedCutAndIgnoredAsLabels) {
  expectRows<int64_t>(DType::I64, kStoredWidth / 2, true, 1,
                      {1, 4, -1, -1, -1});
}

} // namespace
} // namespace memopt
