#pragma once

#include <functional>
#include <span>
#include <vector>

#include "anybatch/listener.hpp"
#include "batching/batch.hpp"

namespace anybatch::engine {

/// A tensor for each input of the model, without a batch axis.
using SampleTensors = std::vector<Tensor>;

/// Samples that can be gone through again and again, with only a few in memory at a time. Files are read where they
/// are; what comes from memory is spooled to a temporary file, since a stream can be read only once.
class SampleStore {
 public:
  SampleStore(const Samples& samples, const BatchRule& rule, const std::string& preprocess, const Listener& listener);

  int64_t size() const { return size_; }
  /// Visits all samples in order, `count` at a time, each time with the index of the first.
  using Visit = std::function<void(int64_t first, std::span<const SampleTensors>)>;
  void for_each(int64_t count, const Visit& visit) const;

 private:
  void open_files(const std::vector<std::string>& sources, const BatchRule& rule, const std::string& preprocess,
                  const Listener& listener);
  void spool(const NextBatch& next_batch, BatchRule rule, const std::string& preprocess);

  /// Gives the next `count` samples, from `first` on. `cursor` starts at 0 and is the reader's own.
  std::function<std::vector<SampleTensors>(int64_t first, int64_t count, int64_t& cursor)> read_;
  int64_t size_ = 0;
};

/// How many samples can go into one batch: one, if each brings its own value for a shared input.
int64_t batch_limit(const BatchRule& rule, int64_t wanted);
Batch batch_of(const BatchRule& rule, std::span<const SampleTensors> samples);
/// One call for each sample, never shared with another, so that statistics count each sample once.
std::vector<Group> calls_of(BatchRule rule, std::span<const SampleTensors> samples);
/// Splits a result of `calls_of` into a tensor for each sample.
std::vector<Tensor> by_sample(std::span<const Piece> pieces);

}  // namespace anybatch::engine
