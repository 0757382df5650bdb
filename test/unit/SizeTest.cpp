#include "memopt/Driver/Pipeline.h"

#include "base/Error.h"

#include <gtest/gtest.h>

namespace memopt {
namespace {

TEST(ParseSize, ReadsWhatPeopleType) {
  EXPECT_EQ(parseSize("16GiB"), 17'179'869'184);
  EXPECT_EQ(parseSize("16 GB"), 16'000'000'000);
  EXPECT_EQ(parseSize("1.5g"), 1'610'612'736);
  EXPECT_EQ(parseSize(" 800mib "), 838'860'800);
  EXPECT_EQ(parseSize("4096"), 4096);
}

TEST(ParseSize, RefusesTheRest) {
  for (const char *text :
       {"", "GiB", "0", "-1g", "1,5g", "1.2.3g", "16 GiBs", "9999999t"})
    EXPECT_THROW(parseSize(text), Error) << text;
}

} // namespace
} // namespace memopt
