#pragma once

#include "base/resampling.hpp"
#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// The one kernel that serves every image.
const Variant& resampling_kernel();

/// The size of some images' pixels and tables, packed to be uploaded in one copy.
int64_t packed_bytes(std::span<const Resampling> resamplings);
/// Lays them out in `packed`. Once that is copied to `address`, the launch fills `tensors`.
Launch pack_images(std::span<const Resampling> resamplings, std::span<const Tensor> tensors,
                   std::span<std::byte> packed, Address address);

}  // namespace anybatch::cuda
