#pragma once

#include "data/dataset.hpp"
#include "detect/heads/head.hpp"

namespace anybatch {

struct Found {
  std::vector<Detection> objects;  ///< The best first.
  int classes = 0;                 ///< 0 if neither the model nor the options tell.
};

/// Turns what an engine gave for an image into the objects in it. Threads may share it.
class Decoder {
 public:
  /// Throws if the options make no sense. Masks take most of the time, so a caller with no use for them says so.
  Decoder(const Engine& engine, DetectOptions options, bool with_masks = true);

  /// `row` holds the outputs for `sample`, without their batch axis.
  Found decode(std::vector<Outputs::Entry> row, const Sample& sample) const;

 private:
  DetectOptions options_;
  bool with_masks_;
  engine::UltralyticsExport exported_;
  std::optional<std::size_t> size_input_;
};

}  // namespace anybatch
