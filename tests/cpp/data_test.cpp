#include <gtest/gtest.h>

#include <numeric>

#include "anybatch/error.hpp"
#include "data/images/resize.hpp"

namespace anybatch {
namespace {

TEST(Preprocess, PrintedSettingsReadBackTheSame) {
  for (const char* text : {"", "imagenet", "yolo", "yolox", "imagenet bgr size=288x320 bicubic", "resize=256,crop=224",
                           "mean=127 std=128 nhwc grey", "mean=0.5 scale=1", "imagenet letterbox pad=0 top-left"}) {
    const Preprocess settings = parse_preprocess(text);
    EXPECT_EQ(parse_preprocess(to_string(settings)), settings) << text;
  }
}

TEST(Image, RowsMayHaveGaps) {
  std::vector<std::uint8_t> pixels(14);  // Two rows of two pixels, and no gap after the last.
  std::iota(pixels.begin(), pixels.end(), 0);
  const Image image(pixels, 2, 2, PixelFormat::bgr, 8);
  const Prepared prepared = Preprocessor({}, DType::u8, {3, 2, 2}).prepare(image);
  const Tensor tensor = resample(std::vector{std::get<Resampling>(prepared)}).front();
  const std::span values = tensor.values<std::uint8_t>();
  EXPECT_EQ(std::vector<int>(values.begin(), values.end()), (std::vector{2, 5, 10, 13, 1, 4, 9, 12, 0, 3, 8, 11}));
}

TEST(Image, RefusesABufferThatIsTooShort) {
  const std::vector<std::uint8_t> pixels(13);
  EXPECT_THROW(Image(pixels, 2, 2, PixelFormat::bgr, 8), Error);
  EXPECT_THROW(Image(pixels, 2, 2, PixelFormat::bgr, 2), Error);
  EXPECT_THROW(Image(pixels, 0, 2, PixelFormat::bgr), Error);
}

}  // namespace
}  // namespace anybatch
