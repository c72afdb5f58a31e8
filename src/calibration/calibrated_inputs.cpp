#include "calibration/calibrated_inputs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "calibration/nodes.hpp"
#include "calibration/statistics/outliers.hpp"
#include "calibration/statistics/statistics.hpp"
#include "data/convert.hpp"
#include "data/images/preprocess.hpp"

namespace anybatch::engine {
namespace {

/// The factor beyond the calibrated range that is refused: far above natural variation, and far below the 255 of pixels
/// that were not scaled.
constexpr float far_outside = 16;
/// An input that was never negative is quantized as unsigned. This limit, as a share of its range, catches pixels that
/// were centred on 0 by mistake.
constexpr float far_below_zero = 0.75;

bool gives_same_levels(const Preprocess& a, const Preprocess& b) {
  if (a.color.value_or(PixelFormat::rgb) != b.color.value_or(PixelFormat::rgb)) return false;
  for (std::size_t c = 0; c < a.mean.size(); ++c) {
    const auto level = [c](const Preprocess& p, float byte) { return (byte * p.scale - p.mean.at(c)) / p.std.at(c); };
    // The same normalisation can be written in several ways and with fewer digits, so half a grey level is tolerated.
    const float half_step = std::abs(level(a, 1) - level(a, 0)) / 2;
    if (std::abs(level(a, 0) - level(b, 0)) > half_step || std::abs(level(a, 255) - level(b, 255)) > half_step)
      return false;
  }
  return true;
}

}  // namespace

Limits limits_for(float largest) {
  const float limit = std::min(far_outside * largest, std::numeric_limits<float>::max());
  return {-limit, limit};
}

void settle_inputs(PrecisionPlan& precisions, const onnx::Model& model, const std::string& preprocess) {
  Calibration& calibration = precisions.calibration;
  if (calibration.ranges.empty()) return;
  if (calibration.preprocess.empty()) calibration.preprocess = preprocess;
  const std::set<std::string> rounded =
      tensors_feeding(model, [&](const std::string& node) { return is_8_bit(precisions.precision_of(node)); });
  std::map<std::string, Limits> settled;
  for (const auto& input : model.inputs()) {
    if (!rounded.contains(input.name) || !is_float(*input.dtype)) continue;
    const Range range = calibration.ranges.contains(input.name) ? calibration.ranges.at(input.name) : Range();
    const float highest = std::max(calibration.input_limits[input.name].highest, limits_for(127 * range.scale).highest);
    if (highest > 0)
      settled[input.name] = {range.negative ? -highest : -highest / far_outside * far_below_zero, highest};
  }
  calibration.input_limits = std::move(settled);
}

void check_preprocess(const Calibration& calibration, const std::string& preprocess) {
  if (calibration.preprocess.empty() || preprocess.empty()) return;
  if (gives_same_levels(parse_preprocess(calibration.preprocess), parse_preprocess(preprocess))) return;
  throw Error(ErrorKind::bad_option,
              fmt::format("preprocess is '{}', but the 8-bit ranges were calibrated with '{}'", preprocess,
                          calibration.preprocess),
              "change only the geometry (size, fit, crop, pad, filter), or build again from calib samples with the new "
              "scale, mean, std and colour order");
}

Error out_of_range(const InputRule& input, int64_t sample, const Limits& limits) {
  const float largest = limits.highest / far_outside;
  return {
      ErrorKind::bad_input,
      fmt::format("input '{}'{} lies far outside the calibrated range of {:.3g} to {:.3g}: it has values below {:.3g} "
                  "or above {:.3g}",
                  input.name, input.shared() ? "" : fmt::format(": sample {}", sample),
                  limits.lowest == -limits.highest ? -largest : 0, largest, limits.lowest, limits.highest),
      "scale it as the calib samples were, such as from 0 to 1 and not to 255; or give calib samples like this one"};
}

void check_ranges(const Calibration& calibration, const BatchRule& rule, const Batch& batch) {
  constexpr int64_t samples_per_task = 16;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    const auto found = calibration.input_limits.find(rule.inputs[i].name);
    if (found == calibration.input_limits.end()) continue;
    const Limits& limits = found->second;
    const Given& given = batch.inputs[i];
    const bool shared = rule.inputs[i].shared();
    const std::optional<int> axis = shared || given.listed ? std::nullopt : std::optional(given.axis);
    std::vector<char> refused(shared ? 1 : batch.samples);
    parallel_for(ceil_div(std::ssize(refused), samples_per_task), [&](int64_t task) {
      for (int64_t at = task * samples_per_task; at < std::min((task + 1) * samples_per_task, std::ssize(refused));
           ++at) {
        const Tensor& tensor = given.tensors[given.listed ? at : 0];
        refused[at] = !is_on_gpu(tensor) && quant::lies_beyond(limits.lowest, limits.highest, tensor, axis, at) ? 1 : 0;
      }
    });
    const auto first = std::ranges::find(refused, 1);
    if (first != refused.end()) throw out_of_range(rule.inputs[i], first - refused.begin(), limits);
  }
}

void shrink_into_range(std::map<std::string, Tensor>& inputs, const Calibration& calibration) {
  for (auto& [name, tensor] : inputs) {
    if (!calibration.input_limits.contains(name) || !is_float(tensor.dtype())) continue;
    std::vector<float> values = as_floats(tensor);
    quant::Extremes extremes;
    extremes.add(values);
    const Limits& limits = calibration.input_limits.at(name);
    const float room = extremes.depth > 0 ? -limits.lowest : limits.highest;
    if (extremes.magnitude <= room) continue;
    const float factor = room / far_outside / extremes.magnitude;
    for (float& value : values) value *= factor;
    tensor = convert_input(Tensor::copy_of(TensorView(std::span(values), tensor.shape())), tensor.dtype());
  }
}

}  // namespace anybatch::engine
