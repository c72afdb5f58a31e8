#pragma once

#include <nanobind/nanobind.h>

namespace anybatch {

/// Tensors on a GPU, which cross as DLPack capsules. Streams cross as the numbers of their handles.
void bind_device_tensors(nanobind::module_& module);

}  // namespace anybatch
