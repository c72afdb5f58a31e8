#include "detect/heads/head.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/rows.hpp"

namespace anybatch {

bool HeadOutputs::may_be(std::initializer_list<std::string_view> heads) const {
  return !is_named() || std::ranges::count(heads, options.head) > 0;
}

const Tensor* HeadOutputs::find(std::string_view name) const {
  for (const auto& [own, tensor] : row) {
    if (own.substr(0, own.find(':')) == name) return &tensor;
  }
  return nullptr;
}

Error HeadOutputs::unreadable(std::string_view problem, std::string hint) const {
  std::vector<std::string> outputs;
  outputs.reserve(row.size());
  for (const auto& [name, tensor] : row) outputs.push_back(fmt::format("'{}' {}", name, to_string(tensor.shape())));
  return {ErrorKind::bad_option, fmt::format("detect: {}; an image gives {}", problem, fmt::join(outputs, ", ")),
          std::move(hint)};
}

Error HeadOutputs::ambiguous(std::string_view one, std::string_view other, std::string_view doubt) const {
  return unreadable(fmt::format("the head could be '{}' or '{}': nothing tells whether {}", one, other, doubt),
                    fmt::format("name the kind of head: {} if so, {} if not", one, other));
}

Candidates read_head(const HeadOutputs& outputs) {
  for (const auto read : {read_lists, read_pair, read_table}) {
    if (std::optional<Candidates> candidates = read(outputs)) return std::move(*candidates);
  }
  throw outputs.unreadable(outputs.is_named() ? fmt::format("the outputs do not fit '{}'", outputs.options.head)
                                              : "the outputs are of no kind that is certain",
                           fmt::format("name the kind of head: {}", fmt::join(std::span(head_names).subspan(1), ", ")));
}

Shape squeezed(Shape shape, std::size_t rank) {
  while (shape.size() > rank && shape.front() == 1) shape.erase(shape.begin());
  return shape;
}

Tensor floats_of(const Tensor& tensor, std::size_t rank) {
  const Shape shape = squeezed(tensor.shape(), rank);
  if (tensor.dtype() == DType::f32) return tensor.reshaped(shape);
  const std::vector<float> values = as_floats(tensor);
  return Tensor::copy_of({std::span(values), shape});
}

bool mentions(std::string_view name, std::initializer_list<std::string_view> words) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::any_of(
      words, [&](std::string_view word) { return !std::ranges::search(name, word, {}, lower).empty(); });
}

bool is_class(float value) { return std::abs(value) < 1e9F && value == std::floor(value); }

// Rounding to fewer bits may leave a score just outside. A NaN is no evidence, and never reaches a threshold.
bool is_probability(float value) { return std::isnan(value) || (value >= -0.01F && value <= 1.01F); }

BoxReader BoxReader::relative(BoxForm form, Extent input) {
  return {form, static_cast<float>(input.width), static_cast<float>(input.height)};
}

Detection BoxReader::operator()(Box box, float score, int64_t class_index, int64_t anchor) const {
  const auto [a, b, c, d] = box;
  if (form == BoxForm::corners_y_first) box = {b, a, d, c};
  if (form == BoxForm::centre_and_size) box = {a - c / 2, b - d / 2, a + c / 2, b + d / 2};
  return {box[0] * scale_x,
          box[1] * scale_y,
          box[2] * scale_x,
          box[3] * scale_y,
          score,
          static_cast<int>(class_index),
          anchor};
}

std::function<MaskPlane(int64_t)> mask_reader(const Tensor& planes, MaskPlane::Span span, float threshold) {
  const Extent size{static_cast<int>(planes.shape().end()[-2]), static_cast<int>(planes.shape().back())};
  return [=](int64_t anchor) {
    const int64_t area = int64_t{size.height} * size.width;
    const std::span own = planes.values<float>().subspan(anchor * area, area);
    return MaskPlane{{own.begin(), own.end()}, size, span, threshold};
  };
}

}  // namespace anybatch
