#include "data/images/tiff.hpp"

#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <string>

#include "base/error.hpp"

namespace anybatch {
namespace {

using std::int64_t;

/// The size limit for one strip or tile: the largest image, with four channels of 16 bits.
constexpr int64_t max_block_bytes = int64_t{1} << 31;

/// A TIFF in memory. libtiff's messages are not printed, and the first is kept for our own error.
class Tiff {
 public:
  explicit Tiff(std::string_view bytes) : bytes_(bytes) {
    const std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> options(TIFFOpenOptionsAlloc(),
                                                                                   TIFFOpenOptionsFree);
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), max_block_bytes);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep_complaint, this);
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    tiff_.reset(TIFFClientOpenExt(
        "", "r", this, read, [](thandle_t, void*, tmsize_t) { return tmsize_t{0}; }, seek, [](thandle_t) { return 0; },
        [](thandle_t self) { return toff_t{of(self).bytes_.size()}; }, nullptr, nullptr, options.get()));
    require(tiff_ != nullptr);
    complaint_.clear();
  }
  Tiff(const Tiff&) = delete;
  Tiff& operator=(const Tiff&) = delete;
  ~Tiff() = default;

  TIFF* get() const { return tiff_.get(); }

  /// T must be the type that libtiff has for the tag.
  template <class T = std::uint16_t>
  int64_t field(std::uint32_t tag, T otherwise = 0) const {
    TIFFGetField(get(), tag, &otherwise);
    return otherwise;
  }

  /// Any error message fails the decode, since after some of them libtiff would carry on with invented pixels.
  void require_decoded(bool succeeded) const { require(succeeded && complaint_.empty()); }

 private:
  static Tiff& of(void* self) { return *static_cast<Tiff*>(self); }

  static tmsize_t read(thandle_t self, void* into, tmsize_t wanted) {
    Tiff& file = of(self);
    if (file.position_ >= file.bytes_.size()) return 0;
    const std::size_t count = file.bytes_.copy(static_cast<char*>(into), wanted, file.position_);
    file.position_ += count;
    return static_cast<tmsize_t>(count);
  }

  static toff_t seek(thandle_t self, toff_t offset, int from) {
    Tiff& file = of(self);
    return file.position_ = offset + (from == SEEK_CUR ? file.position_ : from == SEEK_END ? file.bytes_.size() : 0);
  }

  static int keep_complaint(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* format, va_list values) {
    std::array<char, 256> text{};
    std::vsnprintf(text.data(), text.size(), format, values);
    if (of(self).complaint_.empty()) of(self).complaint_ = text.data();
    return 1;
  }

  void require(bool holds) const {
    if (!holds) throw damaged_image("TIFF", complaint_.empty() ? "its pixels cannot be read" : complaint_);
  }

  std::string_view bytes_;
  toff_t position_ = 0;
  std::string complaint_;
  std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff_{nullptr, TIFFClose};
};

/// Grey or RGB of 8 or 16 bits, as it is stored. libtiff's own conversion would cut it to 8, and multiply it by alpha.
void copy_samples(const Tiff& tiff, const Bitmap& bitmap) {
  const bool tiled = TIFFIsTiled(tiff.get()) != 0;
  const bool planar = tiff.field(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
  const int64_t block_width = tiled ? tiff.field<std::uint32_t>(TIFFTAG_TILEWIDTH) : bitmap.width;
  const int64_t block_height = tiff.field<std::uint32_t>(tiled ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP, UINT32_MAX);
  const int64_t block_bytes = tiled ? TIFFTileSize(tiff.get()) : TIFFStripSize(tiff.get());
  tiff.require_decoded(block_width > 0 && block_height > 0 && block_bytes > 0 && block_bytes <= max_block_bytes);
  const int64_t step = (planar ? 1 : tiff.field(TIFFTAG_SAMPLESPERPIXEL, std::uint16_t{1})) * bitmap.channel_bytes;
  const int64_t kept = planar ? bitmap.channel_bytes : bitmap.pixel_bytes();
  const auto block = std::make_unique_for_overwrite<std::uint8_t[]>(block_bytes);

  const auto copy_block = [&](int plane, int64_t top, int64_t left) {
    const int64_t rows = std::min(block_height, bitmap.height - top);
    const int64_t columns = std::min(block_width, bitmap.width - left);
    const int64_t decoded =
        tiled ? TIFFReadTile(tiff.get(), block.get(), left, top, 0, plane)
              : TIFFReadEncodedStrip(tiff.get(), TIFFComputeStrip(tiff.get(), top, plane), block.get(), block_bytes);
    tiff.require_decoded(decoded >= rows * block_width * step);
    for (int64_t y = 0; y < rows; ++y) {
      std::uint8_t* to = bitmap.row(top + y) + left * bitmap.pixel_bytes() + plane * kept;
      for (int64_t x = 0; x < columns; ++x) {
        std::copy_n(&block[(y * block_width + x) * step], kept, to + x * bitmap.pixel_bytes());
      }
    }
  };
  for (int plane = 0; plane < (planar ? bitmap.channels : 1); ++plane) {
    for (int64_t top = 0; top < bitmap.height; top += block_height) {
      for (int64_t left = 0; left < bitmap.width; left += block_width) copy_block(plane, top, left);
    }
  }
}

/// Palettes, CMYK, YCbCr, and fewer than 8 bits.
void convert_to_rgb(const Tiff& tiff, const Bitmap& bitmap) {
  std::array<char, 1024> cause{};
  if (TIFFRGBAImageOK(tiff.get(), cause.data()) == 0) {
    throw Error(ErrorKind::unsupported, fmt::format("this kind of TIFF cannot be read: {}", cause.data()),
                "save it as a PNG");
  }
  const auto rgba = std::make_unique_for_overwrite<std::uint32_t[]>(int64_t{bitmap.width} * bitmap.height);
  // Requesting the file's own orientation keeps libtiff from flipping the image.
  tiff.require_decoded(
      TIFFReadRGBAImageOriented(tiff.get(), bitmap.width, bitmap.height, rgba.get(), bitmap.orientation, 1) != 0);
  bitmap.copy_rgba(reinterpret_cast<const std::uint8_t*>(rgba.get()));
}

}  // namespace

Bitmap decode_tiff(std::string_view bytes, const PixelCheck& check) {
  const Tiff tiff(bytes);
  const int64_t bits = tiff.field(TIFFTAG_BITSPERSAMPLE, std::uint16_t{1});
  const int64_t number_format = tiff.field(TIFFTAG_SAMPLEFORMAT, std::uint16_t{SAMPLEFORMAT_UINT});
  if (bits > 16 || (number_format != SAMPLEFORMAT_UINT && number_format != SAMPLEFORMAT_VOID)) {
    throw Error(ErrorKind::unsupported,
                "the TIFF holds floats, signed or 32-bit numbers, which have no black and white",
                "scale them as the model expects, and save them as .npy");
  }
  const int64_t colors = tiff.field(TIFFTAG_PHOTOMETRIC, std::uint16_t{PHOTOMETRIC_MINISBLACK});
  const bool grey = colors == PHOTOMETRIC_MINISBLACK || colors == PHOTOMETRIC_MINISWHITE;
  const int64_t samples = tiff.field(TIFFTAG_SAMPLESPERPIXEL, std::uint16_t{1});
  if (grey && samples > 2) {
    throw Error(ErrorKind::unsupported, fmt::format("the TIFF has {} bands that are not marked as RGB", samples),
                "save those that the model takes as an RGB image, or as .npy");
  }
  const bool plain = (bits == 8 || bits == 16) && (grey || (colors == PHOTOMETRIC_RGB && samples >= 3));
  Bitmap bitmap(tiff.field<std::uint32_t>(TIFFTAG_IMAGEWIDTH), tiff.field<std::uint32_t>(TIFFTAG_IMAGELENGTH),
                plain && grey ? 1 : 3, plain && bits == 16 ? 2 : 1, check);
  bitmap.orientation = static_cast<int>(tiff.field(TIFFTAG_ORIENTATION, std::uint16_t{ORIENTATION_TOPLEFT}));
  plain ? copy_samples(tiff, bitmap) : convert_to_rgb(tiff, bitmap);
  if (plain && colors == PHOTOMETRIC_MINISWHITE) {
    for (std::uint8_t& byte : std::span(bitmap.row(0), bitmap.row(bitmap.height))) byte = ~byte;
  }
  return bitmap;
}

}  // namespace anybatch
