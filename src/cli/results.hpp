#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "cli/commands.hpp"
#include "data/dataset.hpp"

// Where `anybatch run` sends its results, one batch at a time.
namespace anybatch::cli {

/// The outputs for some samples.
struct Results {
  const Engine& engine;
  std::span<const Sample> samples;
  Outputs outputs;
  bool bare = false;  ///< One sample, whose outputs are as the model declares them.

  /// Where the output `name` has its samples; unset if it has no such axis.
  std::optional<int> batch_axis(const std::string& name) const;
  /// What sample `i` gave for each of the model's outputs, without the batch axis and without padding.
  std::vector<Outputs::Entry> row(std::int64_t i) const;
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual void add(const Results& results) = 0;
  /// Not called after a failure, so that a part of the results cannot pass for all of them.
  virtual void finish() = 0;
};

/// Writes every output to `job.output`, an .npz or .npy file.
std::unique_ptr<Sink> array_sink(const Job& job, const Engine& engine, bool with_files);
/// Prints each sample's values, or its top classes, as text or JSON.
std::unique_ptr<Sink> printing_sink(const Job& job, const RunSettings& settings);

/// One label a line. Blank lines, a byte-order mark and carriage returns are ignored.
std::vector<std::string> read_labels(const std::filesystem::path& file);

}  // namespace anybatch::cli
