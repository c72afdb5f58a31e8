#pragma once

#include "anybatch/tensor.hpp"

namespace anybatch {

/// `given` in the type that an input takes, where that is what the user meant: a float in another float type, an
/// integer in another integer type. Throws `bad_input` for other pairs, and if a value would not survive.
Tensor convert_input(const Tensor& given, DType wanted);

}  // namespace anybatch
