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

/// Prints what each sample gave under the name of its file: as text, or as the objects of one JSON array.
class RowPrinter {
 public:
  explicit RowPrinter(bool json) : json_(json) {}

  /// `body` is lines of text, or the other members of the object.
  void add(const std::string& origin, const std::string& body);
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
std::unique_ptr<Sink> printing_sink(const Job& job, const RunSettings& settings);

/// Where --draw puts each image in turn.
class DrawingNames {
 public:
  explicit DrawingNames(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path next(const std::filesystem::path& image);

 private:
  std::filesystem::path folder_;
  std::map<std::string, int> counts_;  ///< Files in different folders may share a name.
};

/// Prints each image's objects, writes them to `job.output` as COCO JSON, and draws them.
std::unique_ptr<Sink> detection_sink(const Job& job, const RunSettings& settings);

/// One label a line. Blank lines, a byte-order mark and carriage returns are ignored.
std::vector<std::string> read_labels(const std::filesystem::path& file);
/// Throws if `labels` came from a file and are not one for each class.
void check_labels(const std::filesystem::path& file, const std::vector<std::string>& labels, std::int64_t classes);

}  // namespace anybatch::cli
