#pragma once

#include "data/dataset.hpp"

// The inputs that detectors of the DETR family take beside an image, and that follow from it.
namespace anybatch {

/// `orig_target_sizes`: the image's own width and height.
bool takes_image_size(const InputSlot& slot);
/// That, or `pixel_mask`: a 1 for each pixel of the input.
bool follows_from_image(const InputSlot& slot);

/// One sample of such an input.
Tensor fact_of_image(const InputSlot& slot, const Placement& at);
/// What one sample of `orig_target_sizes` says.
Extent image_size_in(const Tensor& sizes);

}  // namespace anybatch
