#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <ctime>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "calibration/nodes.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/json.hpp"
#include "cli/timing.hpp"
#include "cli/trtexec/flags.hpp"
#include "cli/trtexec/inputs.hpp"
#include "diagnostics/measure.hpp"
#include "engine/access.hpp"

namespace anybatch::cli {
namespace {

using Tensors = std::map<std::string, Tensor>;

constexpr std::array flags_that_name_tensors = {"shapes", "minShapes", "optShapes", "maxShapes", "layerPrecisions"};

/// `level` is I, W or E.
void log(char level, std::string_view message) {
  const std::string stamp = fmt::format("[{:%m/%d/%Y-%H:%M:%S}] [{}] ", fmt::localtime(std::time(nullptr)), level);
  clear_progress();
  for (const std::string& line : split(printable(message), '\n')) {
    if (level == 'I') {
      print(stamp + line + '\n');
    } else {
      fmt::print(stderr, "{}{}\n", stamp, line);
    }
  }
}

void export_list(const std::string& file, const std::vector<std::string>& entries) {
  if (!file.empty()) write_atomically(file, fmt::format("[\n{}\n]\n", fmt::join(entries, ",\n")));
}

void check_outputs(const TrtexecFlags& flags, const std::filesystem::path& model, const Options& options) {
  std::vector<engine::OutputFile> outputs = {{flags.text("saveEngine"), engine::OutputKind::engine}};
  for (const char* flag : {"exportOutput", "exportTimes", "exportProfile", "exportLayerInfo"}) {
    outputs.push_back({flags.text(flag), engine::OutputKind::json});
  }
  std::vector<DataSource> data;
  for (const auto& [name, file] : flags.named_values("loadInputs")) data.push_back({file});
  engine::check_outputs(outputs, options, model, data);
}

/// trtexec may name any layer, but only products have a precision to choose.
void add_pins(const TrtexecFlags& flags, const onnx::Model& model, Options& options, const Listener& listener) {
  for (const auto& pin : flags.pins(listener)) {
    try {
      engine::pinned_layers(model, {.layer_precision = {pin}});
      options.layer_precision.push_back(pin);
    } catch (const Error&) {
      listener.warning(fmt::format(
          "--layerPrecisions: '{}' is ignored, since it matches no convolution or matrix product", pin.first));
    }
  }
}

/// Tensors keep the model's types and plain layout, so a format that asks for another cannot be honoured.
void check_formats(const TrtexecFlags& flags, std::string_view flag, const std::vector<TensorInfo>& tensors) {
  const std::vector<std::string> formats = split(flags.text(flag), ',');
  for (std::size_t i = 0; i < tensors.size() && !formats.empty(); ++i) {
    const std::string& format = formats[std::min(i, formats.size() - 1)];
    std::string type(name_of(tensors[i].dtype));
    if (type.starts_with("float")) type.replace(0, 5, "fp");
    if (type == "bfloat16") type = "bf16";
    const std::size_t colon = format.find(':');
    const bool typed = colon == std::string::npos || format.substr(0, colon) == type;
    if (typed && std::ranges::count(split(format.substr(colon + 1), '+'), "chw") > 0) continue;
    throw Error(ErrorKind::unsupported,
                fmt::format("--{} asks for {}, but '{}' is {}:chw", flag, format, tensors[i].name, type),
                "inputs and outputs keep the model's types; leave the flag out, or export the model with those types");
  }
}

/// The parts of each timed run.
struct Trace {
  Times latency, upload, compute, download;
};

class Trtexec {
 public:
  Trtexec(const TrtexecFlags& flags, const Listener& listener) : flags_(flags), listener_(listener), engine_(open()) {}

  void execute() const {
    check_formats(flags_, "inputIOFormats", engine_.inputs());
    check_formats(flags_, "outputIOFormats", engine_.outputs());
    if (flags_.has("saveEngine")) engine_.save(flags_.text("saveEngine"));
    describe();
    if (flags_.has("skipInference") || flags_.has("buildOnly")) return;

    const Tensors tensors = make_inputs(flags_, engine_, listener_);
    const Inputs inputs(tensors.begin(), tensors.end());
    const Outputs outputs = engine_.run(inputs, listener_);
    const Trace trace = time(inputs, transfer_share(tensors, outputs));
    summarise(trace);
    export_times(trace);
    if (flags_.has("dumpOutput") || flags_.has("exportOutput")) show_outputs(outputs);
    if (flags_.has("dumpProfile") || flags_.has("exportProfile")) profile(inputs);
  }

 private:
  Engine open() const {
    const bool loads = flags_.has("loadEngine");
    if (!loads && !flags_.has("onnx")) {
      throw Error(ErrorKind::bad_option, "--onnx or --loadEngine is needed", "see anybatch trtexec --help");
    }
    if (loads && flags_.has("onnx")) listener_.note("--onnx is ignored, since --loadEngine gives the engine");
    const std::filesystem::path model = flags_.text(loads ? "loadEngine" : "onnx");
    const Options options = flags_.options(listener_);
    check_outputs(flags_, model, options);
    const Stopwatch watch;
    Engine engine = loads ? Engine::load(model, options, listener_) : build(model, options);
    log('I', fmt::format("Engine {} in {:.6g} sec.", loads ? "loaded" : "built", watch.seconds()));
    return engine;
  }

  Engine build(const std::filesystem::path& model, Options options) const {
    if (std::ranges::any_of(flags_that_name_tensors, [&](const char* flag) { return flags_.has(flag); })) {
      const onnx::Model read = onnx::Model::read(model);
      std::ranges::copy(shapes_to_compile(flags_, read), std::back_inserter(options.shapes));
      add_pins(flags_, read, options, listener_);
    }
    try {
      return Engine::build(model, options, listener_);
    } catch (const Error& error) {
      const bool lacks_scales =
          options.precision == Precision::int8 && !flags_.has("calib") && error.kind() == ErrorKind::bad_option;
      if (!lacks_scales || flags_.has("saveEngine")) throw;
    }
    const Tensors made_up = make_inputs(
        flags_, Engine::build(model, {.device = "cpu", .shapes = options.shapes, .batch_axis = options.batch_axis}),
        listener_);
    options.calib = Inputs(made_up.begin(), made_up.end());
    options.min_similarity = 0;
    Engine engine = Engine::build(
        model, options, {.warning = [](std::string_view) {}, .note = listener_.note, .progress = listener_.progress});
    log('W',
        "--int8 has no --calib, so its ranges come from made-up data: the times hold, but the outputs mean nothing");
    return engine;
  }

  void describe() const {
    const Report report = engine_.report();
    log('I', fmt::format("Device: {}\nPrecision: {}", report.device, to_string(report.precision)));
    if (report.calibration && flags_.has("calib")) {
      for (const Similarity& output : report.calibration->similarity) {
        log('I', fmt::format("Output {} has a cosine of {:.5f} with FP32", output.tensor, output.mean));
      }
    }
    std::vector<std::string> layers;
    for (const LayerInfo& layer : report.layers) {
      layers.push_back(title_of(layer));
      if (!flags_.has("dumpLayerInfo") && !flags_.has("verbose")) continue;
      log('I', fmt::format("Layer {}: {}, {}, {}", title_of(layer), layer.operation, layer.precision, layer.kernel));
    }
    if (!flags_.has("exportLayerInfo")) return;
    std::vector<std::string> bindings;
    for (const auto* tensors : {&report.inputs, &report.outputs}) {
      for (const TensorInfo& tensor : *tensors) bindings.push_back(tensor.name);
    }
    write_atomically(flags_.text("exportLayerInfo"), json_text({{"Layers", layers}, {"Bindings", bindings}}) + '\n');
  }

  /// The inputs' share of the bytes that cross to and from the device.
  static double transfer_share(const Tensors& inputs, const Outputs& outputs) {
    double up = 0;
    double down = 1;
    for (const auto& [name, tensor] : inputs) up += static_cast<double>(tensor.bytes().size());
    for (const auto& [name, tensor] : outputs) down += static_cast<double>(tensor.bytes().size());
    return up / (up + down);
  }

  Trace time(const Inputs& inputs, double upload_share) const {
    const Timer resident = [&](int count) { return engine::time_runs(engine_, inputs, count); };
    const Timer whole = flags_.has("noDataTransfers")
                            ? resident
                            : timer_of([&] { engine_.run(inputs, {.warning = [](std::string_view) {}}); });
    const double duration = flags_.number("duration", 3);
    if (duration < 0) throw Error(ErrorKind::bad_option, "--duration cannot be negative", "give a number of seconds");
    measure(whole, flags_.number("warmUp", 200) / 1e3, 1);
    Trace trace{measure(whole, duration, static_cast<int>(flags_.number("iterations", 10)))};
    trace.compute = trace.latency;
    if (!flags_.has("noDataTransfers") && engine::gpu_memory_of(engine_)) {
      trace.compute.seconds = resident(static_cast<int>(trace.latency.seconds.size()));
      log('I', "Copies overlap the computing, so H2D and D2H are what the latency adds to it, shared out by bytes");
    }
    for (std::size_t i = 0; i < trace.latency.seconds.size(); ++i) {
      double& compute = trace.compute.seconds[i];
      compute = std::min(compute, trace.latency.seconds[i]);
      trace.upload.seconds.push_back((trace.latency.seconds[i] - compute) * upload_share);
      trace.download.seconds.push_back((trace.latency.seconds[i] - compute) * (1 - upload_share));
    }
    return trace;
  }

  void summarise(const Trace& trace) const {
    const auto line = [&](std::string_view title, const Times& times) {
      std::string text = fmt::format("{}: min = {:g} ms, max = {:g} ms, mean = {:g} ms, median = {:g} ms", title,
                                     1e3 * times.percentile(0), 1e3 * times.percentile(100), 1e3 * times.mean(),
                                     1e3 * times.percentile(50));
      for (const double percent : flags_.numbers("percentile", {90, 95, 99})) {
        text += fmt::format(", percentile({:g}%) = {:g} ms", percent, 1e3 * times.percentile(percent));
      }
      log('I', text);
    };
    log('I', fmt::format("=== Performance summary ===\nThroughput: {:g} qps", 1 / trace.latency.mean()));
    line("Latency", trace.latency);
    line("Enqueue Time", trace.latency);  // A run returns when it is done.
    line("H2D Latency", trace.upload);
    line("GPU Compute Time", trace.compute);
    line("D2H Latency", trace.download);
    log('I', fmt::format("Total Host Walltime: {:g} s\nTotal GPU Compute Time: {:g} s", trace.latency.total(),
                         trace.compute.total()));
  }

  void export_times(const Trace& trace) const {
    if (!flags_.has("exportTimes")) return;
    std::vector<std::string> runs;
    double start = 0;
    for (std::size_t i = 0; i < trace.latency.seconds.size(); ++i) {
      const double up = 1e3 * trace.upload.seconds[i];
      const double compute = 1e3 * trace.compute.seconds[i];
      const double down = 1e3 * trace.download.seconds[i];
      const double end = start + up + compute + down;
      const double uploaded = start + up;
      const double computed = uploaded + compute;
      runs.push_back(json_text({{"startEnqMs", start},
                                {"endEnqMs", end},
                                {"startH2dMs", start},
                                {"endH2dMs", uploaded},
                                {"startComputeMs", uploaded},
                                {"endComputeMs", computed},
                                {"startD2hMs", computed},
                                {"endD2hMs", end},
                                {"h2dMs", up},
                                {"computeMs", compute},
                                {"d2hMs", down},
                                {"latencyMs", up + compute + down}}));
      start = end;
    }
    export_list(flags_.text("exportTimes"), runs);
  }

  void show_outputs(const Outputs& outputs) const {
    std::vector<std::string> entries;
    if (flags_.has("dumpOutput")) log('I', "Output Tensors:");
    for (const auto& [name, tensor] : outputs) {
      const std::string dimensions = fmt::format("{}", fmt::join(tensor.shape(), "x"));
      if (flags_.has("dumpOutput")) {
        std::vector<std::string> values(tensor.size());
        for (int64_t i = 0; i < tensor.size(); ++i) values[i] = element_text(tensor, i, true);
        log('I', fmt::format("{}: ({})\n{}", name, dimensions, fmt::join(values, " ")));
      }
      entries.push_back(json_text(
          {{"name", name}, {"dimensions", dimensions}, {"values", json_values(tensor.reshaped({tensor.size()}))}}));
    }
    export_list(flags_.text("exportOutput"), entries);
  }

  void profile(const Inputs& inputs) const {
    constexpr int count = 5;
    std::vector<engine::LayerTime> layers;
    std::vector<Times> times;
    double total = 0;
    for (int run = 0; run < count; ++run) {
      layers = engine::time_layers(engine_, inputs);
      times.resize(layers.size());
      for (std::size_t i = 0; i < layers.size(); ++i) {
        times[i].seconds.push_back(layers[i].seconds);
        total += layers[i].seconds;
      }
    }
    std::vector<std::string> entries = {json_text({{"count", count}})};
    std::string table =
        fmt::format("=== Profile ({} iterations ) ===\n   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer", count);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const std::string name = title_of(layers[i].layer);
      const std::array figures = {1e3 * times[i].total(), 1e3 * times[i].mean(), 1e3 * times[i].percentile(50),
                                  total > 0 ? 100 * times[i].total() / total : 0};
      const auto& [all, average, median, share] = figures;
      table += fmt::format("\n{:11.2f} {:12.4f} {:12.4f} {:9.1f}   {}", all, average, median, share, name);
      entries.push_back(json_text(
          {{"name", name}, {"timeMs", all}, {"averageMs", average}, {"medianMs", median}, {"percentage", share}}));
    }
    if (flags_.has("dumpProfile")) log('I', table);
    export_list(flags_.text("exportProfile"), entries);
  }

  const TrtexecFlags& flags_;
  const Listener& listener_;
  Engine engine_;
};

}  // namespace

bool trtexec(const std::vector<std::string>& command) {
  // Scripts look for this tag. Its version is that of the last trtexec to have all the flags.
  const auto announce = [&](std::string_view state) {
    print(fmt::format("&&&& {} TensorRT.trtexec [TensorRT v101600] [b0] # {}\n", state,
                      printable(fmt::format("{}", fmt::join(command, " ")))));
  };
  Listener listener = console_listener(false);
  listener.note = [](std::string_view message) { log('I', message); };
  listener.warning = [](std::string_view message) { log('W', message); };
  announce("RUNNING");
  log('I', "This is anybatch " ANYBATCH_VERSION ", standing in for trtexec. Its engines are not TensorRT plans.");
  try {
    const TrtexecFlags flags({command.begin() + 1, command.end()}, listener);
    if (flags.has("help")) {
      print(trtexec_help);
    } else {
      Trtexec(flags, listener).execute();
    }
  } catch (const std::exception& error) {
    log('E', fmt::format("error: {}", error.what()));
    announce("FAILED");
    return false;
  }
  announce("PASSED");
  return true;
}

}  // namespace anybatch::cli
