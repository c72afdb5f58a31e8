#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>
#include <vector>

#include "base/error.hpp"
#include "data/images/preprocess.hpp"

namespace anybatch {
namespace {

using Words = std::vector<std::string_view>;

constexpr int max_size = 16384;

/// The values of each setting that is a choice, in the order of its enum. Each may also stand alone.
const std::map<std::string_view, Words>& choices() {
  static const std::map<std::string_view, Words> all = {{"preset", {"imagenet", "yolo", "yolox"}},
                                                        {"fit", {"stretch", "crop", "letterbox"}},
                                                        {"filter", {"bilinear", "bicubic", "linear"}},
                                                        {"anchor", {"center", "top_left"}},
                                                        {"color", {"grey", "rgb", "bgr"}},
                                                        {"layout", {"nchw", "nhwc"}}};
  return all;
}

struct Setting {
  std::string_view key;
  Words values;

  Error refusal(std::string_view expected) const {
    return {ErrorKind::bad_option, fmt::format("preprocess: {}={} makes no sense", key, fmt::join(values, ",")),
            fmt::format("{} takes {}", key, expected)};
  }

  template <class Enum>
  Enum choice() const {
    const Words& words = choices().at(key);
    const auto found = values.size() == 1 ? std::ranges::find(words, values[0]) : words.end();
    if (found == words.end()) throw refusal(fmt::format("one of {}", fmt::join(words, ", ")));
    return static_cast<Enum>(found - words.begin());
  }
};

/// Lower case, in the spelling of `choices`, with no brackets and no space round a '='.
std::string normalised(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool gap = std::string_view(" \t\r\n;,()[]\"'").find(c) != std::string_view::npos;
    if (c == '=' && result.ends_with(' ')) result.pop_back();
    if (gap && (result.empty() || result.ends_with(' ') || result.ends_with('='))) continue;
    result += gap ? ' ' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  for (const auto& [other, ours] : std::map<std::string, std::string>{{"gray", "grey"},
                                                                      {"colour", "color"},
                                                                      {"centre", "center"},
                                                                      {"top-left", "top_left"},
                                                                      {"crop-fraction", "crop_fraction"}}) {
    if (const std::size_t at = result.find(other); at != std::string::npos) result.replace(at, other.size(), ours);
  }
  return result;
}

Words split(std::string_view text, char separator) {
  Words words;
  for (std::size_t at = 0; at <= text.size(); at += words.back().size() + 1) {
    words.push_back(text.substr(at, text.find(separator, at) - at));
  }
  return words;
}

Error unknown(std::string_view word) {
  return {ErrorKind::bad_option, fmt::format("preprocess: '{}' is neither a preset nor a setting", word),
          "the presets are imagenet, yolo and yolox; the settings are size, fit, resize, crop, crop_fraction, anchor, "
          "pad, filter, color, layout, scale, mean and std"};
}

/// The preset comes first, wherever it stood.
std::vector<Setting> settings_in(std::string_view text) {
  std::vector<Setting> settings;
  for (const std::string_view word : split(text, ' ')) {
    if (word.empty()) continue;
    const auto has_word = [&](const auto& entry) { return std::ranges::count(entry.second, word) > 0; };
    if (const std::size_t equals = word.find('='); equals != std::string_view::npos) {
      settings.push_back({word.substr(0, equals), {word.substr(equals + 1)}});
    } else if (const auto owner = std::ranges::find_if(choices(), has_word); owner != choices().end()) {
      settings.push_back({owner->first, {word}});
    } else if (!settings.empty() && word.find_first_of("-.0123456789") == 0) {
      settings.back().values.push_back(word);
    } else {
      throw unknown(word);
    }
  }
  std::ranges::stable_partition(settings, [](const Setting& setting) { return setting.key == "preset"; });
  return settings;
}

/// A decimal number or a fraction such as 1/255; NaN if it is neither.
float number(std::string_view text) {
  const Words parts = split(text, '/');
  std::array<float, 2> values = {0, 1};
  if (parts.size() > values.size()) return NAN;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto [end, failure] = std::from_chars(parts[i].begin(), parts[i].end(), values[i]);
    if (failure != std::errc{} || end != parts[i].end()) return NAN;
  }
  return values[0] / values[1];
}

int whole_number(const Setting& setting, std::string_view text, int lowest, int highest) {
  const double value = number(text);
  if (setting.values.size() == 1 && value >= lowest && value <= highest && value == std::floor(value)) {
    return static_cast<int>(value);
  }
  throw setting.refusal(fmt::format("a whole number from {} to {}{}", lowest, highest,
                                    setting.key == "size" || setting.key == "crop" ? ", or HEIGHTxWIDTH" : ""));
}

Extent extent(const Setting& setting) {
  const Words sides = split(setting.values[0], 'x');
  if (sides.size() > 2) throw setting.refusal("one number, or HEIGHTxWIDTH");
  return {whole_number(setting, sides.front(), 1, max_size), whole_number(setting, sides.back(), 1, max_size)};
}

float positive_number(const Setting& setting, float highest) {
  const float value = number(setting.values[0]);
  if (setting.values.size() == 1 && value > 0 && value <= highest) return value;
  throw setting.refusal(fmt::format("a number above 0 and up to {}, such as 0.875 or 1/255", highest));
}

std::array<float, 3> per_channel(const Setting& setting) {
  const std::size_t count = setting.values.size();
  std::array<float, 3> values{};
  for (std::size_t c = 0; c < values.size(); ++c) {
    values[c] = count == 1 || count == 3 ? number(setting.values[c % count]) : NAN;
    if (!std::isfinite(values[c])) throw setting.refusal("one number or three, with a point for decimals");
    if (setting.key == "std" && values[c] <= 0) throw setting.refusal("numbers above 0");
  }
  return values;
}

Preprocess preset(const Setting& setting) {
  const std::array<Preprocess, 3> presets = {{
      {.fit = Fit::crop,
       .crop_fraction = 0.875F,
       .scale = 1.0F / 255,
       .mean = {0.485F, 0.456F, 0.406F},
       .std = {0.229F, 0.224F, 0.225F}},
      {.fit = Fit::letterbox, .filter = Filter::linear, .scale = 1.0F / 255},
      {.fit = Fit::letterbox, .anchor = Anchor::top_left, .filter = Filter::linear, .color = PixelFormat::bgr},
  }};
  return presets.at(setting.choice<std::size_t>());
}

void apply(const Setting& setting, Preprocess& to) {
  const std::string_view key = setting.key;
  if (key == "resize" || key == "crop" || key == "crop_fraction") to.fit = Fit::crop;
  // clang-format off
  if (key == "preset") to = preset(setting);
  else if (key == "size" || key == "crop") to.size = extent(setting);
  else if (key == "fit") to.fit = setting.choice<Fit>();
  else if (key == "resize") to.resize = whole_number(setting, setting.values[0], 1, max_size);
  else if (key == "crop_fraction") to.crop_fraction = positive_number(setting, 1);
  else if (key == "anchor") to.anchor = setting.choice<Anchor>();
  else if (key == "pad") to.pad = whole_number(setting, setting.values[0], 0, 255);
  else if (key == "filter") to.filter = setting.choice<Filter>();
  else if (key == "color") to.color = setting.choice<PixelFormat>();
  else if (key == "layout") to.layout = setting.choice<ImageLayout>();
  else if (key == "scale") to.scale = positive_number(setting, 1);
  else if (key == "mean") to.mean = per_channel(setting);
  else if (key == "std") to.std = per_channel(setting);
  else throw unknown(key);
  // clang-format on
}

template <class Enum>
std::string spelled(std::string_view key, Enum value) {
  return fmt::format("{}={}", key, choices().at(key).at(static_cast<std::size_t>(value)));
}

}  // namespace

Preprocess parse_preprocess(std::string_view text) {
  const std::string words = normalised(text);
  Preprocess result;
  std::set<std::string_view> given;
  for (const Setting& setting : settings_in(words)) {
    if (!given.insert(setting.key).second) {
      throw Error(ErrorKind::bad_option, fmt::format("preprocess: the {} is given twice in '{}'", setting.key, text));
    }
    apply(setting, result);
  }
  if (result.color == PixelFormat::bgr) {  // A preset's statistics belong to the colours, not to their positions.
    if (!given.contains("mean")) std::ranges::reverse(result.mean);
    if (!given.contains("std")) std::ranges::reverse(result.std);
  }
  // Without a scale, the size of the statistics gives their unit: a mean of 0.5 is for [0, 1], and 127.5 for bytes.
  if ((given.contains("mean") || given.contains("std")) && !given.contains("scale")) {
    result.scale = std::max(std::ranges::max(result.mean), std::ranges::max(result.std)) > 1 ? 1 : 1.0F / 255;
  }
  return result;
}

std::string to_string(const Preprocess& settings) {
  const Preprocess plain;
  std::vector<std::string> words;
  if (settings.size) words.push_back(fmt::format("size={}x{}", settings.size->height, settings.size->width));
  if (settings.resize) words.push_back(fmt::format("resize={}", *settings.resize));
  if (settings.crop_fraction != 1) words.push_back(fmt::format("crop_fraction={}", settings.crop_fraction));
  words.push_back(spelled("fit", settings.fit));
  if (settings.anchor != plain.anchor) words.push_back(spelled("anchor", settings.anchor));
  if (settings.pad != plain.pad) words.push_back(fmt::format("pad={}", settings.pad));
  words.push_back(spelled("filter", settings.filter));
  if (settings.color) words.push_back(spelled("color", *settings.color));
  if (settings.layout) words.push_back(spelled("layout", *settings.layout));
  words.push_back(settings.scale == 1.0F / 255 ? "scale=1/255" : fmt::format("scale={}", settings.scale));
  if (settings.mean != plain.mean) words.push_back(fmt::format("mean={}", fmt::join(settings.mean, ",")));
  if (settings.std != plain.std) words.push_back(fmt::format("std={}", fmt::join(settings.std, ",")));
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace anybatch
