#pragma once

#include <map>

#include "onnx/stages/body.hpp"
#include "onnx/stages/remainder.hpp"

namespace anybatch::onnx {

/// Runs for one sample, on the calling thread's arena, all that a stage deferred, up to the next heavy work. It stops
/// at each loop, so that the caller can run that for many samples at once.
class HostRun {
 public:
  /// `inputs` and `outputs` are the sample's tensors for all those of the stage's graph. The stage must outlive it.
  HostRun(const Stage& stage, std::span<const Tensor> inputs, std::span<const Tensor> outputs);

  /// Goes on to the next loop, whose trips the caller may then fill in. Null at the end.
  NestedCall* advance();
  /// After the trips, gets from the device what the host turns out to need.
  void fetch(const std::function<Tensor(const Tensor&)>& to_host);
  HostStep finish();

 private:
  const Remainder& todo_;
  Sweep sweep_;
  std::map<Slot, Tensor> passed_on_;
  std::vector<Slot> cut_;  ///< The slots that the stage's counts have cut.
  std::size_t next_ = 0;
  std::optional<NestedCall> nested_;
};

}  // namespace anybatch::onnx
