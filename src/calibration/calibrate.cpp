#include "calibration/calibrate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "base/system/threads.hpp"
#include "calibration/cache_file.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "calibration/calibration_cache.hpp"
#include "calibration/guard.hpp"
#include "calibration/nodes.hpp"
#include "run/device.hpp"

namespace anybatch::engine {
namespace {

bool needs_ranges(const PrecisionPlan& precisions) {
  return precisions.uses(Precision::int8) || precisions.uses(Precision::fp8);
}

std::optional<std::filesystem::path> cache_in(const Samples& calib) {
  std::filesystem::path path;
  if (const auto* only = std::get_if<std::filesystem::path>(&calib)) path = *only;
  if (const auto* all = std::get_if<std::vector<std::string>>(&calib); all != nullptr && all->size() == 1) {
    path = all->front();
  }
  if (!quant::starts_like_cache(read_start(path))) return std::nullopt;
  return path;
}

void check_options(const onnx::Model& model, const Options& options, const PrecisionPlan& precisions,
                   const Samples& calib) {
  const bool has_calib = !std::holds_alternative<std::monostate>(calib);
  const bool has_ranges = needs_ranges(precisions);
  const bool has_halves = precisions.uses(Precision::fp16) || precisions.uses(Precision::bf16);
  if (has_ranges && !has_calib && !is_quantized(model)) {
    throw Error(ErrorKind::bad_option,
                fmt::format("{} needs calibration data: without it the ranges are guesses, and the results garbage",
                            precisions.uses(Precision::int8) ? "int8" : "fp8"),
                "give calib a few hundred real samples (a folder of images, .npy, .npz or raw binary) or a TensorRT "
                "calibration cache; or use fp16");
  }
  if (has_calib && !has_ranges && (!has_halves || cache_in(calib))) {
    throw Error(ErrorKind::bad_option,
                fmt::format("calib would be ignored, because precision is {}", to_string(options.precision)),
                "set precision to int8, or leave calib out");
  }
  if (!options.save_calib_cache.empty() && (!has_ranges || !has_calib)) {
    throw Error(ErrorKind::bad_option, "save_calib_cache has nothing to save, because nothing is calibrated",
                "set precision to int8 and give calib");
  }
}

/// Sets the ranges in `precisions` by the method asked for or, for `automatic`, by the one whose outputs are closest to
/// FP32's.
CalibMethod choose_ranges(PrecisionPlan& precisions, const Observations& seen, CalibMethod asked,
                          const AccuracyGuard& guard, const Listener& listener) {
  // Not entropy, which clips so much that a few samples flatter it.
  constexpr std::array methods = {CalibMethod::mse, CalibMethod::percentile, CalibMethod::minmax};
  if (asked != CalibMethod::automatic) {
    precisions.calibration = seen.calibration(asked);
    return asked;
  }
  std::array<Calibration, methods.size()> calibrations;
  std::ranges::transform(methods, calibrations.begin(), [&](CalibMethod method) { return seen.calibration(method); });
  std::array<Findings, methods.size()> findings;
  const auto least_noisy = [&](const auto& measure) {
    std::array<double, methods.size()> noise{};  // Sums of logarithms, since each tensor's noise has its own unit.
    for (int64_t i = 0; i < std::ssize(methods); ++i) {
      precisions.calibration = calibrations.at(i);
      findings.at(i) = measure();
      for (const Assessment& each : findings.at(i)) noise.at(i) += std::log(each.noise + 1e-12);
      listener.progress("comparing methods", i + 1, std::ssize(methods));
    }
    return std::ranges::min_element(noise) - noise.begin();
  };
  auto best = least_noisy([&] { return guard.glance_at(precisions); });
  // The worst layers would decide that comparison, and are then raised anyway. Part by part the others count too.
  constexpr double far_off = 8;
  const auto is_far_off = [](const Assessment& each) { return each.excess > far_off; };
  if (!guard.passes(findings.at(best)) && std::ranges::any_of(findings.at(best), is_far_off))
    best = least_noisy([&] { return guard.measure_in_parts(precisions); });
  precisions.calibration = std::move(calibrations.at(best));
  return methods.at(best);
}

/// As an entry of the `shapes` option.
std::map<std::string, Shape> shapes_of(const SampleTensors& sample, const BatchRule& rule) {
  const Group call = calls_of(rule, {&sample, 1}).front();
  std::map<std::string, Shape> shapes;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) shapes[rule.inputs[i].name] = call.signature[i].type.shape;
  return shapes;
}

CalibrationInfo fit_to_samples(Calibrated& result, const Options& options, const TrialSetup& trial,
                               const SampleStore& samples) {
  PrecisionPlan& precisions = result.precisions;
  const Listener& listener = trial.listener;
  if (samples.size() == 0) {
    throw Error(ErrorKind::bad_input, "it holds no samples", "give a few hundred like those that the engine will meet");
  }
  CalibrationInfo info{.samples = samples.size(), .min_similarity = options.min_similarity};
  const std::map<std::string, Precision> pins = precisions.layers;
  const Checkpoints checkpoints = checkpoints_of(trial.model);
  if (is_8_bit(precisions.precision) && options.min_similarity > 0) {
    for (const std::string& node : checkpoints.unchecked_layers) precisions.layers.try_emplace(node, Precision::fp16);
  }
  const Screening screened = screen_samples(samples, trial.rule, listener);
  if (trial.rule.sizes_vary() && trial.rule.example && options.shapes.empty()) {
    result.sample_shapes = shapes_of(screened.chosen.front(), trial.rule);
  }
  Observer observer(trial, samples);
  const AccuracyGuard guard(trial, screened.chosen, checkpoints, options.min_similarity,
                            needs_ranges(precisions) ? &observer : nullptr);
  if (needs_ranges(precisions)) {
    const std::span seen_already = std::span(screened.places).first(guard.samples_kept());
    Observations seen = observer.extremes({seen_already.begin(), seen_already.end()});
    // FP8's error is relative, so clipping buys it nothing.
    const bool clips = precisions.uses(Precision::int8) || options.calib_method != CalibMethod::automatic;
    if (clips) observer.fill_histograms(seen);
    const CalibMethod method = clips ? options.calib_method : CalibMethod::minmax;
    info.method = to_string(choose_ranges(precisions, seen, method, guard, listener));
    for (const auto& [name, largest] : screened.magnitudes)
      precisions.calibration.input_limits[name] = limits_for(largest);
  }
  auto [guarded, findings] = guard.guarded(precisions);
  precisions = std::move(guarded);
  info.similarity.assign(findings.begin(), findings.end());
  std::erase_if(precisions.layers, [&](const auto& layer) { return layer.second == precisions.precision; });
  for (const std::string& node : std::views::keys(precisions.layers)) {
    if (!pins.contains(node)) info.raised_layers.push_back(node);
  }

  if (findings.empty()) return info;
  const Assessment worst = std::ranges::max(findings, {}, &Assessment::excess);
  const std::string found = fmt::format("against FP32, '{}' has {} {:.4f} and a cosine of {:.4f}", worst.tensor,
                                        worst.measure, worst.value, worst.mean);
  if (guard.passes(findings)) {
    listener.note(fmt::format("on {} samples, {}; {} layers were raised for that", info.samples, found,
                              info.raised_layers.size()));
  } else {
    listener.warning(
        fmt::format("could not reach min_similarity {}, which asks for {} {:.4f}: {}, with every layer that is not "
                    "pinned raised; loosen layer_precision, or lower min_similarity",
                    options.min_similarity, worst.measure, worst.required, found));
  }
  return info;
}

}  // namespace

Calibrated calibrate(const onnx::Model& model, const Options& options, const BatchRule& rule, const Samples& calib,
                     const Listener& listener) {
  Calibrated result{{options.precision, pinned_layers(model, options)}};
  check_options(model, options, result.precisions, calib);
  if (std::holds_alternative<std::monostate>(calib)) return result;
  try {
    if (const auto cache = cache_in(calib)) {
      const PrecisionPlan saved = read_cache(*cache, model, rule, listener);
      check_preprocess(saved.calibration, options.preprocess);
      result.precisions.calibration = saved.calibration;
      result.info = CalibrationInfo{.method = "cache"};
      for (const auto& layer : saved.layers) {
        const bool added = layer.second != options.precision && result.precisions.layers.insert(layer).second;
        if (added) result.info->raised_layers.push_back(layer.first);
      }
      listener.note("the ranges come from a cache, so accuracy was not measured; `anybatch verify` does that");
    } else {
      // A back end of its own, so that nothing is tuned for these runs and none of their weights stay in the engine.
      const TrialSetup trial{model, rule, open_device(options.device, {current_threads(), options.max_memory}, {}),
                             listener};
      const SampleStore samples(calib, rule, options.preprocess, listener);
      result.info = fit_to_samples(result, options, trial, samples);
    }
  } catch (const Error& error) {
    throw error.within("calib");
  }
  settle_inputs(result.precisions, model, options.preprocess);
  if (!options.save_calib_cache.empty()) write_cache(options.save_calib_cache, result.precisions, options.calib_method);
  return result;
}

}  // namespace anybatch::engine
