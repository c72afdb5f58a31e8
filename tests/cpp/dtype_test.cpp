#include "base/dtype.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace anybatch {
namespace {

constexpr std::uint16_t f16_infinity = 0x7C00;
constexpr std::uint16_t f16_sign = 0x8000;

/// By IEEE 754's definition. The bits of infinity give 65536, from which rounding measures.
float f16_value(int bits) {
  const int exponent = bits >> 10;
  return std::ldexp(static_cast<float>((exponent > 0 ? 1024 : 0) + bits % 1024), std::max(exponent, 1) - 25);
}

TEST(Float16, EveryNumberRoundsToTheNearestAndTiesToEven) {
  for (int low = 0; low < f16_infinity; ++low) {
    const float tie = (f16_value(low) + f16_value(low + 1)) / 2;
    for (const auto& [number, bits] : {std::pair{f16_value(low), low},
                                       {std::nextafter(tie, 0.0F), low},
                                       {tie, low + low % 2},
                                       {std::nextafter(tie, INFINITY), low + 1}}) {
      ASSERT_EQ(to_f16(number).bits, bits) << number;
      ASSERT_EQ(to_f16(-number).bits, f16_sign | bits) << -number;
    }
  }
  EXPECT_EQ(to_f16(1e30F).bits, f16_infinity);
  EXPECT_TRUE(std::isnan(to_float(to_f16(NAN))));
}

}  // namespace
}  // namespace anybatch
