#include "engine/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace anybatch {
namespace {

using engine::OptionValue;

constexpr std::array<std::string_view, 6> precision_names = {"fp32", "tf32", "fp16", "int8", "bf16", "fp8"};
constexpr std::array<std::string_view, 5> method_names = {"auto", "entropy", "minmax", "percentile", "mse"};
constexpr std::array<std::string_view, 2> switch_names = {"false", "true"};

/// Thrown by the readers below. `set_option` adds the option's name and syntax.
struct Unreadable : std::exception {};

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

/// As the command line would have it.
std::string text_of(const OptionValue& value, std::string_view separator = ",") {
  const auto print = [&]<class T>(const T& held) {
    std::vector<std::string> parts;
    if constexpr (std::is_same_v<T, OptionValue::List>) {
      for (const OptionValue& entry : held) parts.push_back(text_of(entry));
    } else if constexpr (std::is_same_v<T, OptionValue::Map>) {
      for (const auto& [name, entry] : held) parts.push_back(name + ':' + text_of(entry, "x"));
    } else if constexpr (std::is_same_v<T, double>) {
      parts.push_back(fmt::format("{:#}", held));
    } else {
      parts.push_back(fmt::to_string(held));
    }
    return fmt::format("{}", fmt::join(parts, separator));
  };
  return std::visit(print, value.held);
}

/// The entries of a list, the parts of a text, or a lone value.
OptionValue::List entries_of(const OptionValue& value, char separator) {
  if (const auto* list = std::get_if<OptionValue::List>(&value.held)) return *list;
  const auto* text = std::get_if<std::string>(&value.held);
  if (text == nullptr) return {value};
  OptionValue::List parts;
  for (std::size_t start = 0; start <= text->size();) {
    const std::size_t end = std::min(text->find(separator, start), text->size());
    std::string_view part = std::string_view(*text).substr(start, end - start);
    while (part.starts_with(' ')) part.remove_prefix(1);
    while (part.ends_with(' ')) part.remove_suffix(1);
    parts.push_back({std::string(part)});
    start = end + 1;
  }
  return parts;
}

/// A map, or "NAME:VALUE,..." cut at each last colon, since TensorFlow's names hold colons. A bare value's name is "".
OptionValue::Map named_values(const OptionValue& value) {
  if (const auto* map = std::get_if<OptionValue::Map>(&value.held)) return *map;
  OptionValue::Map named;
  for (const OptionValue& entry : entries_of(value, ',')) {
    const auto* text = std::get_if<std::string>(&entry.held);
    const std::size_t cut = text != nullptr ? text->find_last_of(":=") : std::string::npos;
    if (cut == std::string::npos) {
      named.emplace_back("", entry);
    } else {
      named.emplace_back(text->substr(0, cut), OptionValue{text->substr(cut + 1)});
    }
  }
  return named;
}

/// T is int64_t or double.
template <class T>
T number(const OptionValue& value, T lowest, T highest) {
  T read{};
  if (const auto* exact = std::get_if<T>(&value.held)) {
    read = *exact;
  } else if (const auto* whole = std::get_if<int64_t>(&value.held)) {
    read = static_cast<T>(*whole);
  } else if (const auto* text = std::get_if<std::string>(&value.held)) {
    const char* end = text->data() + text->size();
    const auto [stop, failure] = std::from_chars(text->data(), end, read);
    if (failure != std::errc() || stop != end) throw Unreadable();
  } else {
    throw Unreadable();
  }
  const bool in_range = read >= lowest && read <= highest;
  if (!in_range) throw Unreadable();
  return read;
}

int count(const OptionValue& value, int lowest, int highest) {
  return static_cast<int>(number<int64_t>(value, lowest, highest));
}

std::vector<int64_t> numbers(const OptionValue& value, char separator, int64_t lowest, int64_t highest) {
  std::vector<int64_t> values;
  for (const OptionValue& entry : entries_of(value, separator)) values.push_back(number(entry, lowest, highest));
  return values;
}

template <class Choice>
Choice choice(const OptionValue& value, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, lowercase(text_of(value)));
  if (found == names.end()) throw Unreadable();
  return static_cast<Choice>(found - names.begin());
}

struct Unit {
  std::string_view suffix;
  double size;
};

/// A number, or its text with the first of `units` that fits, such as "1.5 GiB".
double quantity(OptionValue value, std::span<const Unit> units, double highest) {
  double size = 1;
  if (auto* text = std::get_if<std::string>(&value.held)) {
    *text = lowercase(*text);
    std::erase(*text, ' ');
    const auto unit = std::ranges::find_if(units, [&](const Unit& each) { return text->ends_with(each.suffix); });
    if (unit != units.end()) {
      text->resize(text->size() - unit->suffix.size());
      size = unit->size;
    }
  }
  return number(value, 0.0, highest / size) * size;
}

int64_t byte_count(const OptionValue& value) {
  constexpr auto units = std::to_array<Unit>({{"k", 0x1p10},
                                              {"kb", 0x1p10},
                                              {"kib", 0x1p10},  //
                                              {"m", 0x1p20},
                                              {"mb", 0x1p20},
                                              {"mib", 0x1p20},  //
                                              {"g", 0x1p30},
                                              {"gb", 0x1p30},
                                              {"gib", 0x1p30},  //
                                              {"t", 0x1p40},
                                              {"tb", 0x1p40},
                                              {"tib", 0x1p40},
                                              {"b", 1}});
  return static_cast<int64_t>(std::ceil(quantity(value, units, 0x1p60)));
}

double seconds(const OptionValue& value) {
  constexpr auto units = std::to_array<Unit>({{"us", 1e-6}, {"ms", 1e-3}, {"s", 1}});
  return quantity(value, units, 3600);
}

BatchAxis batch_axis(const OptionValue& value) {
  if (lowercase(text_of(value)) == "new") return {BatchAxis::Kind::stacked};
  if (lowercase(text_of(value)) == "none") return {BatchAxis::Kind::none};
  return {BatchAxis::Kind::declared, count(value, 0, 1024)};
}

void add_calib(Options& options, const OptionValue& value) {
  const std::string source = text_of(value);
  if (source.empty()) throw Unreadable();
  if (auto* sources = std::get_if<std::vector<std::string>>(&options.calib)) {
    sources->push_back(source);
  } else {
    options.calib = std::vector{source};
  }
}

void add_shapes(Options& options, const OptionValue& value) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, sizes] : named_values(value)) shapes[name] = numbers(sizes, 'x', 0, max_elements);
  options.shapes.push_back(std::move(shapes));
}

void add_batch_axes(Options& options, const OptionValue& value) {
  for (const auto& [name, axis] : named_values(value)) options.batch_axis[name] = batch_axis(axis);
}

void add_pins(Options& options, const OptionValue& value) {
  for (const auto& [pattern, precision] : named_values(value)) {
    if (pattern.empty()) throw Unreadable();
    options.layer_precision.emplace_back(pattern, choice<Precision>(precision, precision_names));
  }
}

void add_outputs(Options& options, const OptionValue& value) {
  for (const OptionValue& name : entries_of(value, ',')) {
    if (options.outputs.emplace_back(text_of(name)).empty()) throw Unreadable();
  }
}

void add_operators(Options& options, const OptionValue& value) {
  if (options.operators.files.emplace_back(text_of(value)).empty()) throw Unreadable();
}

struct Option {
  Options::Description description;
  void (*set)(Options&, const OptionValue&);
};

using Given = const OptionValue&;
constexpr auto all_options = std::to_array<Option>({
    {{"device", "auto|cpu|cuda|cuda:N", "Where to run. auto takes CUDA if it is usable, else the CPU"},
     [](Options& o, Given value) { o.device = text_of(value); }},
    {{"precision", "fp32|tf32|fp16|bf16|int8|fp8",
      "How products are computed. Inputs and outputs keep the model's types"},
     [](Options& o, Given value) { o.precision = choice<Precision>(value, precision_names); }},
    {{"calib", "[NAME=]PATH", "Samples to calibrate with (images, .npy, .npz, raw binary), or a TensorRT cache"},
     add_calib},
    {{"preprocess", "PRESET,KEY=VALUE,...", "How images become tensors: imagenet, yolo and/or settings"},
     [](Options& o, Given value) { o.preprocess = text_of(value); }},
    {{"shapes", "NAME:1x3x224x224,...", "Input sizes to compile ahead; repeat it for more"}, add_shapes},
    {{"batch_axis", "[NAME:]AXIS|new|none,...", "Where tensors have their samples"}, add_batch_axes},
    {{"outputs", "NAME,...", "The tensors to give: any in the graph. What only the others need is dropped"},
     add_outputs},
    {{"operators", "PATH", "An ONNX file of functions that define unknown operators; repeat it for more"},
     add_operators},
    {{"seed", "N", "What random operators' values follow from, with each sample's own inputs (0)"},
     [](Options& o, Given value) { o.seed = number<int64_t>(value, 0, INT64_MAX); }},
    {{"tune_batch", "N,...", "Batch sizes to tune for (1,16,128); never a limit"},
     [](Options& o, Given value) {
       o.tune_batch = text_of(value).empty() ? Shape() : numbers(value, ',', 1, 1 << 20);
     }},
    {{"max_memory", "BYTES[K|M|G]", "The most memory to use; a larger batch runs in parts"},
     [](Options& o, Given value) { o.max_memory = byte_count(value); }},
    {{"threads", "N", "The most CPU threads to use"},
     [](Options& o, Given value) { o.threads = count(value, 0, 1 << 16); }},
    {{"max_delay", "SECONDS[s|ms|us]", "How long a request waits for others to share its launch (0: while busy)"},
     [](Options& o, Given value) { o.max_delay = seconds(value); }},
    {{"max_queue", "N", "How many requests may wait (16384)"},
     [](Options& o, Given value) { o.max_queue = count(value, 1, 1 << 30); }},
    {{"calib_method", "auto|entropy|minmax|percentile|mse", "How 8-bit ranges are chosen. auto keeps the best"},
     [](Options& o, Given value) { o.calib_method = choice<CalibMethod>(value, method_names); }},
    {{"min_similarity", "0..1", "How like FP32's the outputs must stay on the calib samples, as a cosine (0.995)"},
     [](Options& o, Given value) { o.min_similarity = number(value, 0.0, 1.0); }},
    {{"layer_precision", "PATTERN:PRECISION,...", "Pins layers by node or output name; * stands for any text"},
     add_pins},
    {{"save_calib_cache", "PATH", "Writes the 8-bit ranges as a TensorRT calibration cache"},
     [](Options& o, Given value) { o.save_calib_cache = text_of(value); }},
    {{"ignore_cached_kernels", "", "true unless set to false: the kernels in an engine file are code, and are not run"},
     [](Options& o, Given value) { o.ignore_cached_kernels = choice<bool>(value, switch_names); }},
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
  engine::set_option(*this, name, {std::string(text)});
}

void engine::set_option(Options& options, std::string_view name, const OptionValue& value) {
  std::string key(name);
  std::ranges::replace(key, '-', '_');
  std::string known;
  for (const auto& [description, set_from] : all_options) {
    known += fmt::format("{}{}", known.empty() ? "" : ", ", description.name);
    if (description.name != key) continue;
    try {
      return set_from(options, value);
    } catch (const Unreadable&) {
      throw Error(ErrorKind::bad_option, fmt::format("option {}: cannot read '{}'", key, text_of(value)),
                  fmt::format("it takes {}", description.syntax.empty() ? "true|false" : description.syntax));
    }
  }
  throw Error(ErrorKind::bad_option, fmt::format("there is no option '{}'", name), "the options are " + known);
}

}  // namespace anybatch
