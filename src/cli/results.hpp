#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "data/dataset.hpp"
#include "detect/decoder.hpp"

// Where `anybatch run` sends its results, one batch at a time.
namespace anybatch::cli {

/// The outputs for some samples.
struct Results {
  const Engine& engine;
  std::span<const Sample> samples;
  Outputs outputs;
  bool bare = false;  ///< One sample, whose outputs are as the model declares them.

  /// What sample `i` gave.
  std::vector<Outputs::Entry> row(std::int64_t i) const;
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual void add(const Results& results) = 0;
  /// Not called after a failure, so that a part of the results cannot pass for all of them.
  virtual void finish() = 0;
};

Results run_samples(const Engine& engine, const Dataset& dataset, std::span<const Sample> samples,
                    const Listener& listener);
/// Runs all of `dataset`, a batch at a time, and finishes the sinks.
void run_into(std::span<const std::unique_ptr<Sink>> sinks, const Engine& engine, const Dataset& dataset,
              const Job& job, const RunSettings& settings);

/// Prints what each sample gave under the name of its file: as text, or as the objects of one JSON array.
class RowPrinter {
 public:
  explicit RowPrinter(bool json) : json_(json) {}

  void add(const std::string& origin, const std::string& lines);
  /// Adds the object {"file": origin, key: value}.
  void add(const std::string& origin, const std::string& key, Json value);
  void flush();
  void finish() const;

 private:
  bool json_;
  bool started_ = false;
  std::string text_;
};

/// Writes every output to `job.output`, an .npz or .npy file.
std::unique_ptr<Sink> array_sink(const Job& job, const Engine& engine, bool with_files);
/// Prints each sample's values, or its top classes, as text or JSON.
std::unique_ptr<Sink> printing_sink(const Job& job, const RunSettings& settings, const Engine& engine);

/// Where --draw puts each image in turn.
class DrawingNames {
 public:
  explicit DrawingNames(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path next(const std::filesystem::path& image);

 private:
  std::filesystem::path folder_;
  std::map<std::string, int> counts_;  ///< Files in different folders may share a name.
};

/// For each sample.
std::vector<Found> objects_in(const Results& results, const Decoder& decoder);
/// Prints each image's objects, writes them to `job.output` as COCO JSON, and draws them.
std::unique_ptr<Sink> detection_sink(const Job& job, const RunSettings& settings, const Engine& engine);

/// The first output in `row` that has one score for each class, or null.
const Tensor* class_scores_in(const std::vector<Outputs::Entry>& row);
void apply_softmax(std::vector<double>& scores);

/// The names of the classes: the lines of `file`, or else those in the model's metadata.
class Labels {
 public:
  Labels(std::filesystem::path file, const Engine& engine);

  /// Empty if there are none. Throws if the file has another number of them. `classes` is 0 if the model does not tell.
  std::span<const std::string> of(std::int64_t classes) const;

 private:
  std::filesystem::path file_;
  std::vector<std::string> names_;
};

}  // namespace anybatch::cli
