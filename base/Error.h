#ifndef MEMOPT_BASE_ERROR_H
#define MEMOPT_BASE_ERROR_H

#include <cstdint>
#include <iomanip>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

namespace memopt {

/// A failure whose message is written for the user.
class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// The program needs more memory than the budget or the device has.
class DoesNotFit : public Error {
public:
  using Error::Error;
};

/// What a tool exits with after a failure.
inline int exitStatusOf(const std::exception &error) {
  return dynamic_cast<const DoesNotFit *>(&error) ? 3 : 1;
}

constexpr int64_t kMiB = int64_t{1} << 20;

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  throw Error(concat(parts...));
}

template <typename... Parts>
void require(bool holds, const Parts &...rule) {
  if (!holds)
    fail(rule...);
}

inline std::string describeShape(std::span<const int64_t> shape) {
  std::string text = "[";
  for (const int64_t size : shape)
    text += concat(text.size() > 1 ? ", " : "", size);
  return text + "]";
}

inline std::string describeBytes(int64_t bytes) {
  if (bytes < 1024)
    return concat(bytes, " B");
  auto amount = static_cast<double>(bytes);
  const char *unit = "";
  for (const char *next : {" KiB", " MiB", " GiB", " TiB"}) {
    if (amount < 1024)
      break;
    amount /= 1024;
    unit = next;
  }
  return concat(std::fixed, std::setprecision(2), amount, unit);
}

inline int64_t checkedProduct(int64_t lhs, int64_t rhs) {
  int64_t product = 0;
  if (__builtin_mul_overflow(lhs, rhs, &product))
    fail("the size ", lhs, " x ", rhs, " does not fit in 64 bits");
  return product;
}

inline int64_t checkedSum(int64_t lhs, int64_t rhs) {
  int64_t sum = 0;
  if (__builtin_add_overflow(lhs, rhs, &sum))
    fail("the size ", lhs, " + ", rhs, " does not fit in 64 bits");
  return sum;
}

inline int64_t countElements(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0)
      fail("the shape ", describeShape(shape), " has a negative size");
    count = checkedProduct(count, size);
  }
  return count;
}

constexpr int64_t ceilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

} // namespace memopt

#endif
