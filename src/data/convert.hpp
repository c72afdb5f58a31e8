#pragma once

#include <string>
#include <vector>

#include "anybatch/tensor.hpp"

namespace anybatch {

/// `given` in the type that an input takes, where that is what the user meant: a float in another float type, an
/// integer in another integer type, or int64 or float64, which NumPy picks unasked. Throws `bad_input` for other pairs,
/// and if a value would not survive.
Tensor convert_input(const Tensor& given, DType wanted);

std::vector<double> to_doubles(const TensorView& tensor);

/// Whether `given` has the rank of `wanted` and each of its sizes other than -1.
bool shape_fits(const Shape& given, const Shape& wanted);
/// What to do if `given` is NHWC where `wanted` is NCHW, or the reverse; otherwise empty. Only the last three axes
/// count.
std::string layout_hint(const Shape& given, const Shape& wanted);

}  // namespace anybatch
