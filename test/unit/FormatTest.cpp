#include "Programs.h"

#include "base/Error.h"
#include "base/Random.h"
#include "format/Quantization.h"

#include <bit>
#include <cmath>
#include <functional>
#include <gtest/gtest.h>

extern "C" const char *openMissingProgram();

namespace memopt {
namespace {

std::string errorAfter(const std::function<void(Program &, Launch &)> &change) {
  Program program = makeSmallProgram();
  change(program, *program.entries[0]->instructions[0]->operation.AsLaunch());
  try {
    parseProgram(serializeProgram(program), "p");
    return "";
  } catch (const Error &error) {
    return error.what();
  }
}

TEST(ProgramFile, IsVerifiedOnLoad) {
  EXPECT_EQ(errorAfter([](Program &, Launch &) {}), "");
  EXPECT_EQ(errorAfter([](Program &program, Launch &) { program.version = 3; }),
            "p has format version 3, and this memopt reads up to version 2");
  EXPECT_EQ(
      errorAfter([](Program &program, Launch &) { program.arena_bytes = 511; }),
      "p is corrupt: a buffer lies outside the transient region");
  EXPECT_EQ(errorAfter([](Program &, Launch &launch) {
              launch.inputs[0]->offset = 1;
            }),
            "p is corrupt: a view reaches outside its buffer");
  EXPECT_EQ(errorAfter([](Program &, Launch &launch) {
              launch.outputs[0]->buffer = 2;
            }),
            "p is corrupt: a view names a buffer that does not exist");
  EXPECT_EQ(
      errorAfter([](Program &, Launch &launch) {
        launch.inputs[0]->shape = {int64_t{1} << 62};
        launch.inputs[0]->strides = {0};
      }),
      "p is corrupt: the size 4611686018427387904 x 4 does not fit in 64 bits");
  EXPECT_EQ(errorAfter([](Program &program, Launch &) {
              program.entries[0]->inputs[0]->name = "\xB3";
            }),
            "p is corrupt: the name '\xB3' is not UTF-8");
  EXPECT_EQ(errorAfter([](Program &program, Launch &) {
              program.entries.push_back(
                  std::move(makeSmallProgram().entries[0]));
            }),
            "p is corrupt: two entries have the same name");
}

TEST(ProgramFile, ShowsEveryChangedByte) {
  const std::string whole = serializeProgram(makeSmallProgram());
  for (size_t position = 0; position < whole.size(); ++position) {
    std::string damaged = whole;
    damaged[position] ^= 1;
    EXPECT_THROW(parseProgram(damaged, "p"), Error) << position;
    EXPECT_THROW(parseProgram(whole.substr(0, position), "p"), Error)
        << position;
  }
}

TEST(CApi, NamesAFileThatIsMissing) {
  EXPECT_STREQ(openMissingProgram(),
               "cannot open \"missing.mopt\": No such file or directory");
}

float roundThrough(DType type, float value) {
  uint16_t stored = 0;
  convert(&value, DType::F32, 1, &stored, type, 1);
  convert(&stored, type, 1, &value, DType::F32, 1);
  return value;
}

TEST(ProgramFile, KeepsEachKernelsContract) {
  const auto faultAfter = [](const std::function<void(Launch &)> &change) {
    const std::string error =
        errorAfter([&](Program &, Launch &launch) { change(launch); });
    return error.substr(
        std::string("p is corrupt: a launch of 'cumsum' ").size());
  };
  EXPECT_EQ(faultAfter([](Launch &launch) { launch.inputs.clear(); }),
            "lacks the input 'input'");
  EXPECT_EQ(
      faultAfter([](Launch &launch) { launch.outputs[0]->operand = "sums"; }),
      "has the unknown output 'sums'");
  EXPECT_EQ(faultAfter([](Launch &launch) {
              launch.inputs.emplace_back(new View(*launch.inputs[0]));
            }),
            "has the input 'input' twice, or out of order");
  EXPECT_EQ(faultAfter([](Launch &launch) { launch.attributes.clear(); }),
            "lacks the attribute 'reverse'");
  EXPECT_EQ(
      faultAfter([](Launch &launch) { launch.attributes[0]->name = "axis"; }),
      "has the unknown attribute 'axis'");
  EXPECT_EQ(faultAfter([](Launch &launch) {
              launch.attributes[0]->kind = AttributeKind::Real;
            }),
            "needs the attribute 'reverse' once, as Flag");
  EXPECT_EQ(faultAfter([](Launch &launch) { launch.inputs[0]->shape = {32}; }),
            "needs an input of its own shape, with an axis");
}

TEST(Convert, RoundsToNearestEven) {
  EXPECT_EQ(roundThrough(DType::BF16, 257), 256);
  EXPECT_EQ(roundThrough(DType::BF16, 259), 260);
  EXPECT_EQ(roundThrough(DType::F16, 2051), 2052);
  EXPECT_EQ(roundThrough(DType::F16, 1e6), INFINITY);
  EXPECT_TRUE(std::isnan(roundThrough(DType::BF16, NAN)));
}

// What bitsandbytes stores for a weight that ends inside a byte and a block.
TEST(RoundTo, AgreesWithAConversion) {
  std::vector<float> values;
  // Every tie of both types, with its neighbours.
  for (uint64_t tie = 0; tie <= UINT32_MAX; tie += 1U << 12U)
    for (const auto bits : {tie - 1, tie, tie + 1})
      if (const auto value = std::bit_cast<float>(static_cast<uint32_t>(bits));
          !std::isnan(value))
        values.push_back(value);
  for (const DType type : {DType::BF16, DType::F16}) {
    std::vector<uint16_t> narrow(values.size());
    std::vector<float> expected(values.size());
    convert(values.data(), DType::F32, 1, narrow.data(), type,
            std::ssize(values));
    convert(narrow.data(), type, 1, expected.data(), DType::F32,
            std::ssize(values));
    std::vector<float> found = values;
    roundTo(type, found);
    EXPECT_TRUE(found == expected) << nameOf(type);
  }
}

TEST(QuantizedLayout, HasNoPaddingInARaggedNf4Weight) {
  for (const Encoding encoding : {Encoding::Nf4, Encoding::Nf4WideScales}) {
    const QuantizedLayout layout(encoding, 5, 13);
    EXPECT_EQ(layout.codeBytes, 33);
    EXPECT_EQ(layout.blocks, 2);
  }
}

// The known answer of the Random123 library for a zero key and counter.
TEST(Philox, MatchesItsAuthors) {
  const std::array<uint32_t, 4> expected = {0x6627E8D5, 0xE169C58D, 0xBC57AC4C,
                                            0x9B00DBD8};
  const Philox<10> words(0, 0);
  EXPECT_EQ((std::array{words.a, words.b, words.c, words.d}), expected);
}

} // namespace
} // namespace memopt
