#include "calibration/cache_file.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "base/error.hpp"

namespace anybatch::quant {
namespace {

constexpr std::string_view blanks = " \t\r\n";

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::optional<float> scale_from(std::string_view hex) {
  std::uint32_t bits = 0;
  const auto [stop, failure] = std::from_chars(hex.data(), hex.data() + hex.size(), bits, 16);
  const auto scale = std::bit_cast<float>(bits);
  // TensorRT itself writes an infinite scale for a tensor that overflowed, so that is no damage.
  if (failure != std::errc() || stop != hex.data() + hex.size() || std::isnan(scale) || scale < 0) return std::nullopt;
  return scale;
}

}  // namespace

bool starts_like_cache(std::string_view start) { return trimmed(start).starts_with("TRT-"); }

Scales parse_cache(std::string_view text) {
  Scales scales;
  bool after_header = false;
  for (int number = 1; !text.empty(); ++number) {
    const std::size_t end = std::min(text.find('\n'), text.size() - 1) + 1;
    const std::string_view line = trimmed(text.substr(0, end));
    text.remove_prefix(end);
    if (line.empty() || !std::exchange(after_header, true)) continue;
    const std::size_t colon = line.rfind(':');
    const std::optional<float> scale =
        colon == std::string_view::npos ? std::nullopt : scale_from(trimmed(line.substr(colon + 1)));
    if (!scale) {
      throw Error(ErrorKind::bad_file, fmt::format("line {} is no entry of a calibration cache", number),
                  "an entry is a tensor's name, a colon and a positive float in hex, such as 'input: 3c010a14'");
    }
    if (std::isfinite(*scale)) scales[std::string(line.substr(0, colon))] = *scale;
  }
  return scales;
}

std::string print_cache(const Scales& scales, CalibMethod method) {
  // TensorRT ignores a cache whose header names no calibrator of its own.
  std::string text = method == CalibMethod::minmax ? "TRT-8602-MinMaxCalibration\n" : "TRT-8602-EntropyCalibration2\n";
  for (const auto& [name, scale] : scales) {
    if (name.find('\n') != std::string::npos) continue;
    text += fmt::format("{}: {:08x}\n", name, std::bit_cast<std::uint32_t>(scale));
  }
  return text;
}

}  // namespace anybatch::quant
