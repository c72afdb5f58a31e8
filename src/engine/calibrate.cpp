#include "engine/calibrate.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/threads.hpp"
#include "engine/device.hpp"
#include "engine/guard.hpp"
#include "engine/nodes.hpp"
#include "engine/text.hpp"
#include "passes/pipeline.hpp"
#include "quant/cache_file.hpp"

namespace anybatch::engine {
namespace {

bool uses(const Recipe& recipe, Precision precision) {
  return recipe.precision == precision || std::ranges::count(std::views::values(recipe.layers), precision) > 0;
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

void check_options(const Blueprint& blueprint, const Samples& calib) {
  const Options& options = blueprint.options;
  const Recipe& recipe = blueprint.recipe;
  const bool has_calib = !std::holds_alternative<std::monostate>(calib);
  const bool int8 = uses(recipe, Precision::int8);
  if (int8 && !has_calib && !is_quantized(blueprint.model)) {
    throw Error(ErrorKind::bad_option,
                "int8 needs calibration data: without it the ranges are guesses, and the results garbage",
                "give calib a few hundred real samples (a folder of images, .npy, .npz or raw binary) or a TensorRT "
                "calibration cache; or use fp16");
  }
  if (has_calib && !int8 && (!uses(recipe, Precision::fp16) || cache_in(calib))) {
    throw Error(ErrorKind::bad_option,
                fmt::format("calib would be ignored, because precision is {}", to_string(options.precision)),
                "set precision to int8, or leave calib out");
  }
  if (!options.save_calib_cache.empty() && (!int8 || !has_calib)) {
    throw Error(ErrorKind::bad_option, "save_calib_cache has nothing to save, because nothing is calibrated",
                "set precision to int8 and give calib");
  }
}

/// The names that quantizing the first stage asks for, as far as the model's sizes are known.
std::set<std::string> names_needed(const onnx::Model& model, const BatchRule& rule) {
  std::set<std::string> names;
  if (!rule.example) return names;
  const Graph graph = simplify(onnx::lower(model, rule.signature(*rule.example)).graph);
  for (const auto& [name, value] : values_to_range(graph)) names.insert(name);
  return names;
}

Calibration read_cache(const std::filesystem::path& path, const onnx::Model& model, const BatchRule& rule,
                       const Listener& listener) {
  const quant::Scales scales = quant::parse_cache(read_file(path));
  const std::set<std::string> needed = names_needed(model, rule);
  std::set<std::string> missing = needed;
  std::erase_if(missing, [&](const std::string& name) { return scales.contains(name); });
  // Unrelated models often share the names of their inputs and outputs, so a few matches prove nothing.
  std::set<std::string> tensors = needed;
  for (const onnx::Declaration& input : model.inputs()) tensors.insert(input.name);
  for (const onnx::NodeOutline& node : model.outline()) tensors.insert(node.outputs.begin(), node.outputs.end());
  std::vector<std::string> strangers;
  std::size_t known = 0;
  for (const std::string& name : std::views::keys(scales)) {
    if (tensors.contains(name)) {
      ++known;
    } else if (!name.starts_with("(Unnamed Layer")) {
      strangers.push_back(name);
    }
  }
  const bool gives_nothing = known == 0 || (!needed.empty() && missing.size() == needed.size());
  if (gives_nothing || (strangers.size() > known && 2 * missing.size() >= needed.size())) {
    throw Error(ErrorKind::bad_input,
                fmt::format("the names in the calibration cache '{}' do not match the model: it has {}, where the "
                            "model needs {}",
                            path.string(), scales.empty() ? "none" : quoted_list(std::views::keys(scales)),
                            quoted_list(needed)),
                "use the cache that was made for this model, or give calib the samples themselves");
  }
  if (!missing.empty()) {
    listener.warning(fmt::format("the calibration cache has no scale for {}, so the layers that read them stay in FP16",
                                 quoted_list(missing)));
  }
  Calibration calibration;
  for (const auto& [name, scale] : scales) calibration.ranges[name] = {scale};
  return calibration;
}

/// Leaves in `recipe` the ranges of the method that is asked for, or that gives the outputs most like FP32's.
CalibMethod choose_ranges(Recipe& recipe, const Observations& seen, CalibMethod asked, const AccuracyGuard& guard,
                          const Listener& listener) {
  constexpr std::array methods = {CalibMethod::mse, CalibMethod::percentile, CalibMethod::minmax, CalibMethod::entropy};
  constexpr std::size_t samples_per_method = 32;
  CalibMethod best = asked;
  double highest = -2;
  for (int64_t i = 0; asked == CalibMethod::automatic && i < std::ssize(methods); ++i) {
    recipe.calibration = seen.calibration(methods.at(i));
    if (const double similarity = worst_of(guard.measure(recipe, samples_per_method)).mean; similarity > highest) {
      highest = similarity;
      best = methods.at(i);
    }
    listener.progress("comparing methods", i + 1, std::ssize(methods));
  }
  recipe.calibration = seen.calibration(best);
  return best;
}

/// As an entry of the `shapes` option.
std::map<std::string, Shape> shapes_of(const SampleTensors& sample, const BatchRule& rule) {
  const Group call = calls_of(rule, {&sample, 1}).front();
  std::map<std::string, Shape> shapes;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) shapes[rule.inputs[i].name] = call.signature[i].type.shape;
  return shapes;
}

CalibrationInfo fit_to_samples(Recipe& recipe, Options& options, const Bench& bench, const SampleStore& samples) {
  const Listener& listener = bench.listener;
  if (samples.size() == 0) {
    throw Error(ErrorKind::bad_input, "it holds no samples", "give a few hundred like those that the engine will meet");
  }
  CalibrationInfo info{.samples = samples.size(), .min_similarity = options.min_similarity};
  const std::map<std::string, Precision> pins = recipe.layers;
  const Checkpoints checkpoints = checkpoints_of(bench.model);
  if (recipe.precision == Precision::int8 && options.min_similarity > 0) {
    for (const std::string& node : checkpoints.unchecked_layers) recipe.layers.try_emplace(node, Precision::fp16);
  }
  const std::vector<SampleTensors> chosen = screen_samples(samples, bench.rule, listener);
  // The samples show which of the free sizes are worth compiling ahead.
  if (bench.rule.sizes_vary() && bench.rule.example && options.shapes.empty()) {
    options.shapes.push_back(shapes_of(chosen.front(), bench.rule));
  }
  const AccuracyGuard guard(bench, chosen, checkpoints.tensors);
  if (uses(recipe, Precision::int8)) {
    info.method = to_string(choose_ranges(recipe, observe(bench, samples), options.calib_method, guard, listener));
  }
  info.similarity = guard.measure(recipe);
  if (worst_of(info.similarity).mean < options.min_similarity) {
    recipe = guard.raised(recipe, options.min_similarity);
    info.similarity = guard.measure(recipe);
  }
  std::erase_if(recipe.layers, [&](const auto& layer) { return layer.second == recipe.precision; });
  for (const std::string& node : std::views::keys(recipe.layers)) {
    if (!pins.contains(node)) info.raised_layers.push_back(node);
  }

  const Similarity worst = worst_of(info.similarity);
  if (worst.mean < options.min_similarity) {
    listener.warning(fmt::format(
        "could not reach min_similarity {}: '{}' has a cosine of {:.6f} with FP32, with every layer that is not pinned "
        "raised; loosen layer_precision, or lower min_similarity",
        options.min_similarity, worst.tensor, worst.mean));
  } else if (!info.similarity.empty()) {
    listener.note(fmt::format("on {} samples, '{}' has a cosine of {:.4f} with FP32; {} layers were raised for that",
                              info.samples, worst.tensor, worst.mean, info.raised_layers.size()));
  }
  return info;
}

void save_cache(const Blueprint& blueprint, const Listener& listener) {
  quant::Scales scales;
  for (const auto& [name, range] : blueprint.recipe.calibration.ranges) scales[name] = range.scale;
  write_atomically(blueprint.options.save_calib_cache, quant::print_cache(scales, blueprint.options.calib_method));
  if (blueprint.calibration->raised_layers.empty()) return;
  listener.warning(
      fmt::format("a calibration cache holds only scales, so an engine built from this one will be less "
                  "accurate unless layer_precision pins the layers that were raised: {}",
                  quoted_list(blueprint.calibration->raised_layers)));
}

}  // namespace

void choose_recipe(Blueprint& blueprint, const BatchRule& rule, const Samples& calib, const Listener& listener) {
  const onnx::Model& model = blueprint.model;
  Options& options = blueprint.options;
  blueprint.recipe = {options.precision, pinned_layers(model, options)};
  check_options(blueprint, calib);
  if (std::holds_alternative<std::monostate>(calib)) return;
  try {
    if (const auto cache = cache_in(calib)) {
      blueprint.recipe.calibration = read_cache(*cache, model, rule, listener);
      blueprint.calibration = CalibrationInfo{.method = "cache"};
      listener.note("the ranges come from a cache, so accuracy was not measured; `anybatch verify` does that");
    } else {
      // A back end of its own, so that nothing is tuned for these runs and none of their weights stay in the engine.
      const Bench bench{model, rule, open_device(options.device, {current_threads(), options.max_memory}, {}),
                        listener};
      const SampleStore samples(calib, rule, options.preprocess, listener);
      blueprint.calibration = fit_to_samples(blueprint.recipe, options, bench, samples);
    }
  } catch (const Error& error) {
    throw error.within("calib");
  }
  if (!options.save_calib_cache.empty()) save_cache(blueprint, listener);
}

}  // namespace anybatch::engine
