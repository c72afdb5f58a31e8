#pragma once

#include <optional>

#include "plan/gpu_memory.hpp"

namespace anybatch::engine {

/// How one run reaches tensors on the GPU: in the order of one stream. One that is made empty reaches none.
struct GpuAccess {
  GpuMemory* memory = nullptr;
  StreamHandle stream = nullptr;

  /// Throws unless the bytes are on the host or can be reached.
  void check(std::span<const std::byte> bytes, Memory where) const;
  Tensor allocate(DType dtype, const Shape& shape, Memory where) const;
  void copy(const TensorView& from, Tensor to) const;
  /// The tensor itself if it is there already.
  Tensor moved_to(Memory where, const Tensor& tensor) const;
  /// Tensors of one type and shape as the rows of one, which is on the GPU if any of them is.
  Tensor stacked(std::span<const Tensor> tensors) const;
};

inline bool is_on_gpu(const TensorView& tensor) { return tensor.memory() == Memory::gpu; }

}  // namespace anybatch::engine
