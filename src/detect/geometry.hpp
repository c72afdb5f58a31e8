#pragma once

#include <array>

#include "detect/heads/head.hpp"

// From the pixels of a model's input to those of the image that lay there.
namespace anybatch {

/// Moves the box and the keypoints. All but an oriented box are kept within the image.
void move_to_image(Detection& object, const Placement& at);
/// `object` is still in the input's pixels.
Mask mask_in_image(const MaskPlane& plane, const Detection& object, const Placement& at);

/// Clockwise from the one that is the top left before the box is turned, each as x and y.
std::array<std::array<float, 2>, 4> corners_of(const Detection& object);
/// The left, top, width and height of the upright box round those corners.
Box upright_box(const Detection& object);

}  // namespace anybatch
