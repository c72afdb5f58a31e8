#include "data/images/codecs.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <string>

// clang-format off: jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
#include <jerror.h>
#include <jpeglib.h>
// clang-format on
#include <png.h>
#include <stb_image.h>
#include <webp/demux.h>

#include "base/error.hpp"
#include "data/images/tiff.hpp"

// libjpeg and libpng let an error handler leave by any non-local jump. Ours throw, so that destructors run.
namespace anybatch {
namespace {

using namespace std::string_view_literals;

bool is_jpeg(std::string_view start) { return start.starts_with("\xff\xd8\xff"); }
bool is_png(std::string_view start) { return start.starts_with("\x89PNG"); }
/// Two letters alone would match too many raw files, so the header's reserved zeros must be there too.
bool is_bmp(std::string_view start) {
  return start.starts_with("BM") && start.size() >= 10 && start.substr(6, 4) == "\0\0\0\0"sv;
}
bool is_gif(std::string_view start) { return start.starts_with("GIF87a") || start.starts_with("GIF89a"); }
bool is_webp(std::string_view start) {
  return start.starts_with("RIFF") && start.size() >= 12 && start.substr(8, 4) == "WEBP";
}
/// In either byte order, and also as BigTIFF.
bool is_tiff(std::string_view start) {
  return std::ranges::count(std::array{"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}, start.substr(0, 4)) > 0;
}

[[noreturn]] void jpeg_failed(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> cause{};
  jpeg->err->format_message(jpeg, cause.data());
  throw damaged_image("JPEG", cause.data());
}

/// After these warnings libjpeg would carry on with invented pixels.
void jpeg_warned(j_common_ptr jpeg, int /*level*/) {
  const int code = jpeg->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE) jpeg_failed(jpeg);
}

/// JPEG files store CMYK inverted, by Adobe's convention: 255 is no ink.
void cmyk_to_rgb(const std::uint8_t* cmyk, std::int64_t width, std::uint8_t* rgb) {
  for (std::int64_t x = 0; x < width; ++x) {
    for (int c = 0; c < 3; ++c) rgb[3 * x + c] = (cmyk[4 * x + c] * cmyk[4 * x + 3] + 127) / 255;
  }
}

Bitmap decode_jpeg(std::string_view bytes, const PixelCheck& check) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = jpeg_failed;
  errors.emit_message = jpeg_warned;
  jpeg_create_decompress(&jpeg);
  const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> cleanup(&jpeg,
                                                                                            jpeg_destroy_decompress);
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);

  Bitmap bitmap(jpeg.image_width, jpeg.image_height, jpeg.out_color_space == JCS_GRAYSCALE ? 1 : 3, 1, check);
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view segment(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (!segment.starts_with(exif_tag)) continue;
    bitmap.orientation = orientation_in(segment);
    break;  // An editor may leave older segments behind the first.
  }
  const bool cmyk = jpeg.out_color_space == JCS_CMYK;
  jpeg_start_decompress(&jpeg);
  if (!cmyk && jpeg.output_components != bitmap.channels) throw damaged_image("JPEG", "its colour space is unknown");
  std::vector<std::uint8_t> inks(cmyk ? std::int64_t{4} * bitmap.width : 0);
  for (int y = 0; y < bitmap.height; ++y) {
    JSAMPROW row = cmyk ? inks.data() : bitmap.row(y);
    jpeg_read_scanlines(&jpeg, &row, 1);
    if (cmyk) cmyk_to_rgb(row, bitmap.width, bitmap.row(y));
  }
  return bitmap;
}

struct PngReader {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, png_const_charp cause) { throw damaged_image("PNG", cause); },
      [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);

  PngReader() = default;
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
};

Bitmap decode_png(std::string_view bytes, const PixelCheck& check) {
  const PngReader reader;
  const auto& [png, info] = reader;
  png_set_read_fn(png, &bytes, [](png_structp source, png_bytep into, std::size_t count) {
    auto& left = *static_cast<std::string_view*>(png_get_io_ptr(source));
    if (left.size() < count) throw damaged_image("PNG", "the file is cut short");
    std::copy_n(left.begin(), count, into);
    left.remove_prefix(count);
  });
  png_read_info(png, info);
  png_set_expand(png);
  png_set_swap(png);
  png_set_strip_alpha(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  Bitmap bitmap(png_get_image_width(png, info), png_get_image_height(png, info), png_get_channels(png, info),
                png_get_bit_depth(png, info) / 8, check);
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < bitmap.height; ++y) png_read_row(png, bitmap.row(y), nullptr);
  }
  try {
    png_read_end(png, info);  // The orientation may follow the pixels.
  } catch (const Error&) {    // NOLINT(bugprone-empty-catch): the pixels are complete, so later damage is harmless.
  }
  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &exif_size, &exif) != 0) {
    bitmap.orientation = orientation_in({reinterpret_cast<const char*>(exif), exif_size});
  }
  return bitmap;
}

Bitmap decode_with_stb(std::string_view format, std::string_view bytes, const PixelCheck& check) {
  // stb_image takes missing bytes for zeros, so it reads through callbacks that notice.
  struct Source {
    std::string_view left;
    bool overrun = false;
  } source{bytes};
  const stbi_io_callbacks callbacks{
      .read =
          [](void* user, char* into, int wanted) {
            auto& [left, overrun] = *static_cast<Source*>(user);
            const std::size_t count = left.copy(into, wanted);
            left.remove_prefix(count);
            overrun |= count == 0;
            return static_cast<int>(count);
          },
      .skip =
          [](void* user, int count) {
            std::string_view& left = static_cast<Source*>(user)->left;
            left.remove_prefix(std::min<std::size_t>(count, left.size()));
          },
      .eof = [](void* user) { return static_cast<int>(static_cast<Source*>(user)->left.empty()); }};
  int width = 0;
  int height = 0;
  if (stbi_info_from_callbacks(&callbacks, &source, &width, &height, nullptr) == 0) {
    throw Error(ErrorKind::bad_file, fmt::format("the {} is damaged, or compressed in an unusual way", format),
                "save it as a PNG");
  }
  Bitmap bitmap(width, std::abs(std::int64_t{height}), 3, 1, check);  // It is negative if the top row comes first.
  source = {bytes};
  const std::unique_ptr<stbi_uc, decltype(&stbi_image_free)> pixels(
      stbi_load_from_callbacks(&callbacks, &source, &width, &height, nullptr, 3), stbi_image_free);
  if (!pixels) throw damaged_image(format, stbi_failure_reason());
  if (source.overrun) throw damaged_image(format, "the file is cut short");
  std::copy_n(pixels.get(), std::int64_t{3} * bitmap.width * bitmap.height, bitmap.row(0));
  return bitmap;
}

/// stb_image gives black for the first frame's transparent colour. Alpha is ignored, so its flag is cleared.
std::string opaque_gif(std::string_view bytes) {
  std::string gif(bytes);
  const auto byte = [&](std::size_t at) { return at < gif.size() ? static_cast<unsigned char>(gif[at]) : 0; };
  constexpr int has_palette = 0x80;
  constexpr int extension = 0x21;
  constexpr int graphic_control = 0xf9;
  std::size_t at = 13 + ((byte(10) & has_palette) != 0 ? 6 << (byte(10) & 7) : 0);
  for (; byte(at) == extension; ++at) {
    if (byte(at + 1) == graphic_control && (byte(at + 3) & 1) != 0) gif[at + 3] ^= 1;
    for (at += 2; byte(at) != 0;) at += byte(at) + 1;
  }
  return gif;
}

/// libwebp's animation decoder also reads still images.
Bitmap decode_webp(std::string_view bytes, const PixelCheck& check) {
  const WebPData data{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) throw damaged_image("WebP", "the file is cut short, or its header is wrong");
  Bitmap bitmap(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH), WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT),
                3, 1, check);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    bitmap.orientation = orientation_in({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(WebPAnimDecoderNew(&data, nullptr),
                                                                                  WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  int time = 0;
  if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &time) == 0) {
    throw damaged_image("WebP", "its pixels cannot be read");
  }
  bitmap.copy_rgba(rgba);
  return bitmap;
}

}  // namespace

bool is_image(std::string_view start) {
  return is_jpeg(start) || is_png(start) || is_bmp(start) || is_gif(start) || is_webp(start) || is_tiff(start);
}

Bitmap decode_image(std::string_view bytes, const PixelCheck& check) {
  if (is_jpeg(bytes)) return decode_jpeg(bytes, check);
  if (is_png(bytes)) return decode_png(bytes, check);
  if (is_bmp(bytes)) return decode_with_stb("BMP", bytes, check);
  if (is_gif(bytes)) return decode_with_stb("GIF", opaque_gif(bytes), check);
  if (is_webp(bytes)) return decode_webp(bytes, check);
  if (is_tiff(bytes)) return decode_tiff(bytes, check);
  if (bytes.empty()) throw Error(ErrorKind::bad_file, "the file is empty");
  throw Error(ErrorKind::bad_file, "its content is not JPEG, PNG, BMP, GIF, WebP or TIFF",
              "convert it to one of these");
}

}  // namespace anybatch
