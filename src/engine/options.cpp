#include "anybatch/options.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace anybatch {
namespace {

constexpr std::array<std::string_view, 4> precision_names = {"fp32", "tf32", "fp16", "int8"};
constexpr std::array<std::string_view, 5> method_names = {"auto", "entropy", "minmax", "percentile", "mse"};
constexpr std::array<std::string_view, 2> switch_names = {"false", "true"};

/// Thrown by the readers below. `Options::set` knows which option it was and what would have been right.
struct Unreadable : std::exception {};

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    std::string_view part = text.substr(start, end - start);
    while (part.starts_with(' ')) part.remove_prefix(1);
    while (part.ends_with(' ')) part.remove_suffix(1);
    parts.push_back(part);
    start = end + 1;
  }
  return parts;
}

/// "NAME:VALUE,...", cut at each last colon, because TensorFlow's names hold colons. A bare value has the name "".
std::vector<std::pair<std::string, std::string_view>> named_values(std::string_view text) {
  std::vector<std::pair<std::string, std::string_view>> entries;
  for (const std::string_view entry : split(text, ',')) {
    const std::size_t cut = entry.find_last_of(":=");
    if (cut == std::string_view::npos) {
      entries.emplace_back("", entry);
    } else {
      entries.emplace_back(entry.substr(0, cut), entry.substr(cut + 1));
    }
  }
  return entries;
}

template <class T>
T number(std::string_view text, T lowest, T highest) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, failure] = std::from_chars(text.data(), end, value);
  const bool in_range = value >= lowest && value <= highest;
  if (failure != std::errc() || stop != end || !in_range) throw Unreadable();
  return value;
}

std::vector<int64_t> numbers(std::string_view text, char separator, int64_t lowest, int64_t highest) {
  std::vector<int64_t> values;
  for (const std::string_view part : split(text, separator)) values.push_back(number(part, lowest, highest));
  return values;
}

template <class Choice>
Choice choice(std::string_view text, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, lowercase(text));
  if (found == names.end()) throw Unreadable();
  return static_cast<Choice>(found - names.begin());
}

/// Such as "300M", "1.5GiB" or "4096". Units are powers of 1024.
int64_t byte_count(std::string_view text) {
  std::string amount = lowercase(text);
  std::erase(amount, ' ');
  if (amount.ends_with("ib")) amount.resize(amount.size() - 2);
  if (amount.ends_with('b')) amount.pop_back();
  const std::size_t unit = amount.empty() ? std::string::npos : std::string_view("kmgt").find(amount.back());
  const int shift = unit == std::string::npos ? 0 : 10 * static_cast<int>(unit + 1);
  if (shift > 0) amount.pop_back();
  return static_cast<int64_t>(std::ceil(std::ldexp(number(amount, 0.0, std::ldexp(1.0, 60 - shift)), shift)));
}

BatchAxis batch_axis(std::string_view text) {
  if (lowercase(text) == "new") return {BatchAxis::Kind::stacked};
  if (lowercase(text) == "none") return {BatchAxis::Kind::none};
  return {BatchAxis::Kind::declared, number(text, 0, 1024)};
}

void add_calib(Options& options, std::string_view text) {
  if (text.empty()) throw Unreadable();
  if (auto* sources = std::get_if<std::vector<std::string>>(&options.calib)) {
    sources->emplace_back(text);
  } else {
    options.calib = std::vector{std::string(text)};
  }
}

void add_shapes(Options& options, std::string_view text) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, sizes] : named_values(text)) shapes[name] = numbers(sizes, 'x', 0, max_elements);
  options.shapes.push_back(std::move(shapes));
}

void add_batch_axes(Options& options, std::string_view text) {
  for (const auto& [name, value] : named_values(text)) options.batch_axis[name] = batch_axis(value);
}

void add_pins(Options& options, std::string_view text) {
  for (const auto& [pattern, value] : named_values(text)) {
    if (pattern.empty()) throw Unreadable();
    options.layer_precision.emplace_back(pattern, choice<Precision>(value, precision_names));
  }
}

struct Option {
  Options::Description description;
  void (*set)(Options&, std::string_view);
};

using Text = std::string_view;
constexpr auto all_options = std::to_array<Option>({
    {{"device", "auto|cpu|cuda|cuda:N", "Where to run. auto takes CUDA if it is usable, else the CPU"},
     [](Options& o, Text text) { o.device = text; }},
    {{"precision", "fp32|tf32|fp16|int8", "How products are computed. Inputs and outputs keep the model's types"},
     [](Options& o, Text text) { o.precision = choice<Precision>(text, precision_names); }},
    {{"calib", "[NAME=]PATH", "Samples to calibrate with (images, .npy, .npz, raw binary), or a TensorRT cache"},
     add_calib},
    {{"preprocess", "PRESET,KEY=VALUE,...", "How images become tensors: imagenet, yolo and/or settings"},
     [](Options& o, Text text) { o.preprocess = text; }},
    {{"shapes", "NAME:1x3x224x224,...", "Input sizes to compile ahead; repeat it for more"}, add_shapes},
    {{"batch_axis", "[NAME:]AXIS|new|none,...", "Where tensors have their samples"}, add_batch_axes},
    {{"tune_batch", "N,...", "Batch sizes to tune for (1,16,128); never a limit"},
     [](Options& o, Text text) { o.tune_batch = text.empty() ? Shape() : numbers(text, ',', 1, 1 << 20); }},
    {{"max_memory", "BYTES[K|M|G]", "The most memory to use; a larger batch runs in parts"},
     [](Options& o, Text text) { o.max_memory = byte_count(text); }},
    {{"threads", "N", "The most CPU threads to use"},
     [](Options& o, Text text) { o.threads = number(text, 0, 1 << 16); }},
    {{"calib_method", "auto|entropy|minmax|percentile|mse", "How INT8 ranges are chosen. auto keeps the best"},
     [](Options& o, Text text) { o.calib_method = choice<CalibMethod>(text, method_names); }},
    {{"min_similarity", "0..1", "How like FP32's the outputs must stay on the calib samples, as a cosine (0.995)"},
     [](Options& o, Text text) { o.min_similarity = number(text, 0.0, 1.0); }},
    {{"layer_precision", "PATTERN:PRECISION,...", "Pins layers by node or output name; * stands for any text"},
     add_pins},
    {{"save_calib_cache", "PATH", "Writes the INT8 ranges as a TensorRT calibration cache"},
     [](Options& o, Text text) { o.save_calib_cache = text; }},
    {{"ignore_cached_kernels", "", "true unless set to false: the kernels in an engine file are code, and are not run"},
     [](Options& o, Text text) { o.ignore_cached_kernels = choice<bool>(text, switch_names); }},
});

constexpr auto all_descriptions = [] {
  std::array<Options::Description, all_options.size()> descriptions;
  std::ranges::transform(all_options, descriptions.begin(), &Option::description);
  return descriptions;
}();

}  // namespace

std::string to_string(Precision precision) { return std::string(precision_names.at(static_cast<int>(precision))); }

std::string to_string(CalibMethod method) { return std::string(method_names.at(static_cast<int>(method))); }

std::string to_string(BatchAxis batch_axis) {
  if (batch_axis.kind == BatchAxis::Kind::declared) return std::to_string(batch_axis.axis);
  return batch_axis.kind == BatchAxis::Kind::stacked ? "new" : "none";
}

std::span<const Options::Description> Options::descriptions() { return all_descriptions; }

void Options::set(std::string_view name, std::string_view text) {
  std::string key(name);
  std::ranges::replace(key, '-', '_');
  std::string known;
  for (const auto& [description, set_from] : all_options) {
    known += fmt::format("{}{}", known.empty() ? "" : ", ", description.name);
    if (description.name != key) continue;
    try {
      return set_from(*this, text);
    } catch (const Unreadable&) {
      throw Error(ErrorKind::bad_option, fmt::format("option {}: cannot read '{}'", key, text),
                  fmt::format("it takes {}", description.syntax.empty() ? "true|false" : description.syntax));
    }
  }
  throw Error(ErrorKind::bad_option, fmt::format("there is no option '{}'", name), "the options are " + known);
}

}  // namespace anybatch
