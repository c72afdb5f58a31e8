#include "cli/trtexec/flags.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.hpp"

namespace anybatch::cli {

const std::string_view trtexec_help =
    R"(Takes the command lines of TensorRT's trtexec and prints what its scripts parse.
Usage: anybatch trtexec --onnx=MODEL | --loadEngine=ENGINE [--flag[=value] ...]

Building   --saveEngine --fp16 --bf16 --int8 --fp8 --best --noTF32 --calib --minShapes --optShapes --maxShapes
           --device --precisionConstraints --layerPrecisions --inputIOFormats --outputIOFormats --skipInference
Timing     --shapes --batch --loadInputs --warmUp --duration --iterations --percentile --noDataTransfers
Reporting  --verbose --dumpOutput --dumpProfile --dumpLayerInfo
           --exportOutput --exportTimes --exportProfile --exportLayerInfo

--calib takes a TensorRT cache, and also raw samples, an .npy, an .npz or a folder of images. The options of
`anybatch build` work too, as in --preprocess=imagenet. trtexec's other flags are accepted with a note.
)";

namespace {

constexpr std::string_view with_value =
    "onnx saveEngine loadEngine calib shapes minShapes optShapes maxShapes batch device precisionConstraints "
    "layerPrecisions inputIOFormats outputIOFormats loadInputs warmUp duration iterations percentile exportOutput "
    "exportTimes exportProfile exportLayerInfo";

constexpr std::string_view switches =
    "fp16 bf16 int8 fp8 best noTF32 skipInference buildOnly noDataTransfers includeDataTransfers verbose dumpOutput "
    "dumpProfile dumpLayerInfo help";

/// These steer TensorRT's builder or its timing loop, and change no result.
constexpr std::string_view without_meaning =
    "allocationStrategy allowGPUFallback allowWeightStreaming asyncFileReader avgRuns avgTiming "
    "builderOptimizationLevel calibProfile directIO distributiveIndependence dumpOptimizationProfile dumpRefit "
    "errorOnTimingCacheMiss excludeLeanRuntime explicitBatch explicitPrecision exposeDMA getPlanVersionOnly "
    "hardwareCompatibilityLevel heuristic idleTime ignoreParsedPluginLibs infStreams int4 l2LimitForTiling "
    "layerOutputTypes leanDLLPath maxAuxStreams maxBatch maxShapesCalib maxTactics memPoolSize minShapesCalib "
    "minTiming monitorMemory nativeInstanceNorm noBuilderCache noCompilationCache noCudaGraph noSpinWait "
    "nvtxMode optShapesCalib persistentCacheRatio pluginInstanceNorm preview profile profilingVerbosity refit "
    "runtimePlatform separateProfileRun sleepTime streams strictTypes stripAllWeights stripWeights stronglyTyped "
    "tacticSources tempdir tempfileControls threads tilingOptimizationLevel timeDeserialize timeRefit timingCacheFile "
    "useCudaGraph useManagedMemory useProfile useRuntime useSpinWait vc versionCompatible weightless "
    "weightStreamingBudget workspace";

constexpr std::string_view plugin_flags = "plugins staticPlugins dynamicPlugins setPluginsToSerialize";

/// Flags that cannot be honoured, each with the reason.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> impossible = {{
    {"sparsity", "anybatch does not prune weights"},
    {"useDLACore buildDLAStandalone layerDeviceTypes",
     "anybatch does not use the DLA; leave the flag out to run on the GPU"},
    {plugin_flags, "anybatch loads no plugin library; EfficientNMS_TRT, BatchedNMS_TRT and CropAndResize are built in"},
    {"uff uffInput uffNHWC deploy model output",
     "anybatch reads ONNX only; convert the model, and give it with --onnx"},
    {"safe consistency restricted", "anybatch has no safety-certified runtime"},
    {"markDebug saveDebugTensors saveAllDebugTensors markUnfusedTensorsAsDebugTensors dumpRawBindingsToFile",
     "`anybatch run -o` writes outputs, and `anybatch verify` looks at every layer"},
}};

bool among(std::string_view flags, std::string_view flag) { return std::ranges::count(split(flags, ' '), flag) > 0; }

/// Such a flag is harmless if its value turns the feature off, or names TensorRT's own plugins.
bool asks_for_nothing(std::string_view flag, std::string_view value) {
  if (among(plugin_flags, flag)) return value.find("nvinfer_plugin") != std::string_view::npos;
  return (flag == "useDLACore" && value == "-1") || (flag == "sparsity" && value != "force");
}

bool is_own_option(std::string flag) {
  std::ranges::replace(flag, '-', '_');
  return std::ranges::count(Options::descriptions(), flag, &Options::Description::name) > 0;
}

double number_in(std::string_view flag, std::string_view text) {
  double value = 0;
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), value);
  if (failure == std::errc{} && end == text.end() && std::abs(value) < 2e9) return value;
  throw Error(ErrorKind::bad_option, fmt::format("--{}: '{}' is not a number in range", flag, text));
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t at = 0; at < text.size(); at += parts.back().size() + 1) {
    parts.emplace_back(text.substr(at, text.find(separator, at) - at));
  }
  return parts;
}

bool name_matches(std::string_view pattern, std::string_view name) {
  const std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  return name.starts_with(pattern.substr(0, star)) && name.substr(star).ends_with(pattern.substr(star + 1));
}

TrtexecFlags::TrtexecFlags(std::span<const std::string> arguments, const Listener& listener) {
  for (const std::string& argument : arguments) {
    const std::size_t equals = std::min(argument.find('='), argument.size());
    const std::string flag = argument == "-h"             ? "help"
                             : argument.starts_with("--") ? argument.substr(2, equals - 2)
                                                          : "";
    const std::string value = argument.substr(std::min(equals + 1, argument.size()));
    for (const auto& [flags, reason] : impossible) {
      if (!among(flags, flag) || asks_for_nothing(flag, value)) continue;
      throw Error(ErrorKind::unsupported, fmt::format("{} cannot be honoured", argument), std::string(reason));
    }
    if (among(with_value, flag) && value.empty()) {
      throw Error(ErrorKind::bad_option, fmt::format("--{} has no value", flag),
                  fmt::format("write --{}=VALUE; a space does not attach a value", flag));
    }
    if (among(with_value, flag) || among(switches, flag)) {
      values_[flag] = value;
    } else if (is_own_option(flag) && !(flag == "threads" && value.empty())) {
      own_.set(flag, value.empty() ? "true" : value);
    } else if (among(without_meaning, flag) || asks_for_nothing(flag, value)) {
      listener.note(fmt::format("{} has no meaning for anybatch and is ignored", argument));
    } else {
      throw Error(ErrorKind::bad_option, fmt::format("Unknown option: {}", argument), "see anybatch trtexec --help");
    }
  }
}

std::string TrtexecFlags::text(std::string_view flag) const { return has(flag) ? values_.find(flag)->second : ""; }

double TrtexecFlags::number(std::string_view flag, double otherwise) const {
  return has(flag) ? number_in(flag, text(flag)) : otherwise;
}

std::vector<double> TrtexecFlags::numbers(std::string_view flag, std::vector<double> otherwise) const {
  if (!has(flag)) return otherwise;
  std::vector<double> values;
  for (const std::string& part : split(text(flag), ',')) values.push_back(number_in(flag, part));
  return values;
}

std::vector<std::pair<std::string, std::string>> TrtexecFlags::named_values(std::string_view flag) const {
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& entry : split(text(flag), ',')) {
    const bool quoted = entry.starts_with('\'') && entry.find("':", 1) != std::string::npos;
    const std::size_t colon = quoted ? entry.find("':", 1) + 1 : entry.rfind(':');
    if (colon == std::string::npos) {
      throw Error(ErrorKind::bad_option, fmt::format("--{}: '{}' is not NAME:VALUE", flag, entry));
    }
    entries.emplace_back(quoted ? entry.substr(1, colon - 2) : entry.substr(0, colon), entry.substr(colon + 1));
  }
  return entries;
}

std::map<std::string, Shape> TrtexecFlags::shapes(std::string_view flag) const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, sizes] : named_values(flag)) {
    Shape& shape = shapes[name];
    if (sizes == "scalar") continue;
    for (const std::string& size : split(sizes, 'x')) shape.push_back(static_cast<std::int64_t>(number_in(flag, size)));
  }
  return shapes;
}

Options TrtexecFlags::options(const Listener& listener) const {
  Options options = own_;
  const std::string device = text("device");
  if (device.find_first_not_of("0123456789") != std::string::npos) {
    options.device = device;
  } else if (number("device", 0) > 0) {
    options.device = "cuda:" + device;
  }
  if (has("loadEngine")) return options;

  if (options.precision == Precision::fp32 && !has("noTF32")) options.precision = Precision::tf32;
  if (has("bf16")) options.precision = Precision::bf16;
  if (has("fp16") || has("best")) options.precision = Precision::fp16;
  if (has("fp8") && has("calib")) options.precision = Precision::fp8;
  if (has("fp8") && !has("calib"))
    listener.warning("--fp8 has no effect without --calib; a model's own FP8 scales apply anyway");
  if (has("int8") || (has("best") && has("calib"))) options.precision = Precision::int8;
  if (has("best") && options.precision != Precision::int8)
    listener.warning("--best gives FP16, since INT8 needs --calib");
  if (has("calib") && options.precision != Precision::int8 && options.precision != Precision::fp8) {
    listener.warning("--calib has no effect without --int8 or --fp8");
  } else if (has("calib")) {
    options.set("calib", text("calib"));
  }
  return options;
}

std::vector<std::pair<std::string, Precision>> TrtexecFlags::pins(const Listener& listener) const {
  const bool constrained = has("precisionConstraints") && text("precisionConstraints") != "none";
  if (has("layerPrecisions") && !constrained)
    listener.warning("--layerPrecisions has no effect without --precisionConstraints");
  Options options;
  for (const auto& [pattern, type] : named_values(constrained ? "layerPrecisions" : "")) {
    if (among("int32 int64 uint8 bool", type)) continue;
    options.set("layer_precision", fmt::format("{}:{}", pattern, type));
  }
  // In trtexec an exact name beats a wildcard, wherever it stands.
  std::ranges::stable_partition(options.layer_precision,
                                [](const auto& pin) { return pin.first.find('*') != std::string::npos; });
  return options.layer_precision;
}

}  // namespace anybatch::cli
