#pragma once

#include <mutex>

#include "anybatch/engine.hpp"
#include "server/models/settings.hpp"
#include "server/models/statistics.hpp"
#include "server/protocol/inference.hpp"
#include "server/transport/client.hpp"

namespace anybatch::server {

/// An input or output as clients see it.
struct TensorFace {
  std::string name;
  DType dtype;
  Shape shape;  ///< With the batch axis, and -1 for a free size.
  std::optional<int> batch_axis;
  std::string format;
};

/// One version of a model, with its engine. Thread-safe.
class Model {
 public:
  /// Builds or loads the engine.
  explicit Model(ModelSettings settings);

  const ModelSettings& settings() const { return settings_; }
  const Engine& engine() const { return engine_; }
  std::vector<TensorFace> inputs() const;
  std::vector<TensorFace> outputs() const;
  Statistics statistics() const;

  /// Waits for the reply.
  InferReply infer(const InferRequest& request, const Client& client) const;
  /// The request whose body is one sample of the only input, or an image's file, and nothing else.
  InferRequest bare_request(std::string_view body, Lease& lease) const;

 private:
  class Attempt;

  ModelSettings settings_;
  Listener listener_;
  Engine engine_;
  mutable std::mutex mutex_;
  mutable Statistics statistics_;
};

}  // namespace anybatch::server
