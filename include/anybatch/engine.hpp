#pragma once

#include <cstddef>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "anybatch/batch.hpp"
#include "anybatch/listener.hpp"
#include "anybatch/options.hpp"
#include "anybatch/report.hpp"

namespace anybatch {

namespace engine {
class EngineState;
}

/// A model compiled for one device. It never changes, may be run from many threads at once, and is cheap to copy.
class Engine {
 public:
  /// From an ONNX model.
  static Engine build(const std::filesystem::path& model, const Options& options = {}, const Listener& listener = {});
  static Engine build(std::span<const std::byte> model, const Options& options = {}, const Listener& listener = {});

  /// From an engine file; an ONNX model is built instead. An engine keeps the precision, calibration and batch axes
  /// that it was built with, and options that ask for others are refused.
  static Engine load(const std::filesystem::path& file, const Options& options = {}, const Listener& listener = {});
  static Engine load(std::span<const std::byte> file, const Options& options = {}, const Listener& listener = {});

  /// The file is never seen partly written.
  void save(const std::filesystem::path& file) const;
  /// The bytes that `save` writes.
  std::string serialize() const;

  /// Row i of each output is, bit for bit, what sample i gives alone.
  Outputs run(const Inputs& inputs, const Listener& listener = {}) const;
  /// For a model with one input.
  Outputs run(const TensorView& batch, const Listener& listener = {}) const { return run({{"", batch}}, listener); }
  /// The same, into memory of the caller's or on the GPU. An output that has a buffer is a view of it.
  Outputs run_into(const Inputs& inputs, const Destination& destination, const Listener& listener = {}) const;

  /// Gives what `run` would give or throw, from a launch that waiting requests share. The inputs must be on the host,
  /// and are copied. `listener` may be called on a thread of the engine's. Throws only if `max_queue` requests wait.
  /// The last copy of an engine answers its requests before it is destroyed.
  std::future<Outputs> submit(const Inputs& inputs, const Listener& listener = {}) const;
  std::future<Outputs> submit(const TensorView& batch, const Listener& listener = {}) const;

  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  /// The model's `metadata_props`.
  std::map<std::string, std::string> metadata() const;
  Report report() const;

 private:
  friend class engine::EngineState;
  explicit Engine(std::shared_ptr<const engine::EngineState> state) : state_(std::move(state)) {}

  std::shared_ptr<const engine::EngineState> state_;
};

}  // namespace anybatch
