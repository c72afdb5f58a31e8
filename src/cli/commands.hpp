#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/detect.hpp"
#include "anybatch/listener.hpp"
#include "anybatch/options.hpp"
#include "anybatch/report.hpp"
#include "engine/output_files.hpp"

// The subcommands, as plain functions. Only main.cpp knows how a command line is parsed.
namespace anybatch::cli {

/// What every subcommand is given.
struct Job {
  std::filesystem::path model;    ///< An ONNX model or an engine.
  std::vector<std::string> data;  ///< Each PATH or NAME=PATH.
  std::filesystem::path output;
  Options options;
  bool json = false;
  Listener listener;
};

/// Throws, before any long work, if one of `outputs` or the job's calibration cache cannot be written, or would replace
/// a file of another kind, one of the job's own, or `also_read`.
void check_outputs(const Job& job, std::vector<engine::OutputFile> outputs = {},
                   const std::filesystem::path& also_read = {});
/// A layer's main node, and how many more it computes.
std::string title_of(const LayerInfo& layer);

void build(const Job& job);
void inspect(const Job& job);
/// With an architecture, such as 90 for sm_90, the plan is that GPU's and comes with its sources.
void inspect_plan(const Job& job, std::optional<int> architecture);

struct VerifySettings {
  std::filesystem::path expect;  ///< Empty, or an .npz of the outputs that another runtime gave.
  std::filesystem::path html;
};
void verify(const Job& job, const VerifySettings& settings);

struct RunSettings {
  std::int64_t batch = 0;  ///< 0 to choose by the size of a sample.
  int top = 0;
  bool softmax = false;
  std::filesystem::path labels;
  bool skip_bad = false;
  bool detect = false;
  DetectOptions detect_options;
  std::filesystem::path draw;
};
void run(const Job& job, const RunSettings& settings);
/// Without `truth`, the folders of the data name the classes.
void eval(const Job& job, const RunSettings& settings, std::filesystem::path truth);

struct BenchSettings {
  std::vector<std::int64_t> batches = {1, 16, 128};
  double seconds = 1;
  bool profile = false;
};
void bench(const Job& job, const BenchSettings& settings);

/// Becomes the server, a program beside this one. `arguments` are pairs of a flag's name and its value.
[[noreturn]] void serve(std::vector<std::string> arguments);

/// `command` is the program's name and then trtexec's flags. Reports its own errors, and tells whether it passed.
bool trtexec(const std::vector<std::string>& command);

}  // namespace anybatch::cli
