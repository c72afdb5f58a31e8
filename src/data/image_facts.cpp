#include "data/image_facts.hpp"

#include <algorithm>

#include "base/shape.hpp"
#include "data/convert.hpp"

namespace anybatch {

bool takes_image_size(const InputSlot& slot) {
  return slot.name == "orig_target_sizes" && slot.batch_axis && slot.sample == Shape{2};
}

bool follows_from_image(const InputSlot& slot) {
  return takes_image_size(slot) || (slot.name == "pixel_mask" && slot.batch_axis && slot.sample.size() == 2);
}

Tensor fact_of_image(const InputSlot& slot, const Placement& at) {
  if (takes_image_size(slot)) {
    const std::array<int64_t, 2> size = {at.image.width, at.image.height};
    return convert_input(Tensor::copy_of({std::span(size), {2}}), slot.dtype);
  }
  Tensor ones(DType::i64, {slot.sample[0] < 0 ? at.tensor.height : slot.sample[0],
                           slot.sample[1] < 0 ? at.tensor.width : slot.sample[1]});
  std::ranges::fill(ones.mutable_values<int64_t>(), 1);
  return convert_input(ones, slot.dtype);
}

Extent image_size_in(const Tensor& sizes) {
  const std::vector<double> size = to_doubles(sizes);
  const auto side = [](double length) { return length >= 1 && length < 2e9 ? static_cast<int>(length) : 1; };
  return {side(size.at(1)), side(size.at(0))};
}

}  // namespace anybatch
