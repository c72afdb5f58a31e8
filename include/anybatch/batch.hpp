#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "anybatch/image.hpp"
#include "anybatch/tensor.hpp"

namespace anybatch {

/// What one input of the model is given: a tensor that holds the whole batch, a list of samples (each with or without
/// its batch axis, and of any sizes that the model allows), or images for the engine to preprocess.
using Input = std::variant<TensorView, std::vector<TensorView>, std::vector<Image>>;

/// By name. The name "" stands for a model's only input.
using Inputs = std::map<std::string, Input>;

/// Named tensors in the model's order. One whose size can differ between samples is followed by `<name>.shape`.
class Outputs {
 public:
  using Entry = std::pair<std::string, Tensor>;

  Outputs() = default;
  explicit Outputs(std::vector<Entry> entries) : entries_(std::move(entries)) {}

  /// Throws an Error that lists the names if there is no such output.
  const Tensor& at(std::string_view name) const;
  bool contains(std::string_view name) const;

  std::size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<Entry> entries_;
};

/// Memory of the caller's for one output. It has the output's type and exactly its size, or more if that is ragged.
struct OutputBuffer {
  template <class T, std::size_t Extent>
  OutputBuffer(std::span<T, Extent> values, Memory memory = Memory::host)
      : dtype(dtype_of<T>()), bytes(std::as_writable_bytes(values)), memory(memory) {}

  DType dtype;
  std::span<std::byte> bytes;
  Memory memory;
};

/// Where a run leaves its outputs, and when.
struct Destination {
  /// By the name of the output.
  std::map<std::string, OutputBuffer> buffers;
  /// Where the other outputs are allocated.
  Memory memory = Memory::host;
  /// A cudaStream_t. GPU memory is read and written in its order, and the call may return before that is done.
  /// Without it, the run follows the work on the default stream and is done when the call returns.
  std::optional<void*> stream;
};

/// Gives batch after batch, of any sizes, and then nothing. A batch's memory need only last until the next call.
using NextBatch = std::function<std::optional<Inputs>()>;

/// Any number of samples: none, a file or folder, several as `anybatch run` takes them (each PATH or NAME=PATH), one
/// batch in memory, or a stream of batches.
using Samples = std::variant<std::monostate, std::filesystem::path, std::vector<std::string>, Inputs, NextBatch>;

}  // namespace anybatch
