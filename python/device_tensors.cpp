#include "device_tensors.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>

#include <bit>

#include "base/error.hpp"
#include "engine/access.hpp"
#include "run/gpu_access.hpp"

namespace anybatch {
namespace {

namespace nb = nanobind;

using Foreign = nb::ndarray<nb::ro>;

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const std::string_view name = name_of(dtype);
  const Code code = dtype == DType::boolean ? Code::Bool
                    : dtype == DType::bf16  ? Code::Bfloat
                    : name[0] == 'f'        ? Code::Float
                    : name[0] == 'u'        ? Code::UInt
                                            : Code::Int;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(const Foreign& array) {
  for (int i = 0; i <= static_cast<int>(DType::f64); ++i) {
    if (dlpack_type(static_cast<DType>(i)) == array.dtype()) return static_cast<DType>(i);
  }
  throw Error(ErrorKind::bad_input, "got a tensor of a type that no model takes", "pass booleans, integers or floats");
}

bool is_dense(const Shape& shape, const Strides& strides) {
  const Strides dense = dense_strides(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

StreamHandle handle_of(std::uintptr_t stream) { return std::bit_cast<StreamHandle>(stream); }

struct Gpu {
  std::shared_ptr<GpuMemory> memory;

  /// A strided array is copied in the order of `stream`. Either way, the tensor keeps the array alive.
  Tensor tensor_from(const Foreign& array, std::uintptr_t stream) const {
    const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
    const Strides strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
    const auto* first = static_cast<const std::byte*>(array.data());
    if (array.size() == 0 || is_dense(shape, strides)) {
      return {TensorView(dtype_of(array), shape, {first, array.nbytes()}, Memory::gpu),
              std::make_shared<Foreign>(array)};
    }
    const Tensor dense = memory->compact(dtype_of(array), shape, strides, first, handle_of(stream));
    return {dense, std::make_shared<std::pair<Tensor, Foreign>>(dense, array)};
  }

  /// For use on the stream `user`, of a tensor that was written on the stream `writer`.
  nb::ndarray<> capsule_of(nb::pointer_and_handle<Tensor> held, std::uintptr_t writer, std::uintptr_t user) const {
    Tensor& tensor = *held.p;
    if (user != writer) memory->share(tensor, handle_of(writer), handle_of(user));
    const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
    return {tensor.mutable_bytes().data(), shape.size(),     shape.data(), held.h, nullptr, dlpack_type(tensor.dtype()),
            nb::device::cuda::value,       memory->ordinal()};
  }

  Tensor to_host(const Tensor& tensor, std::uintptr_t stream) const {
    return engine::GpuAccess{memory.get(), handle_of(stream)}.moved_to(Memory::host, tensor);
  }
};

}  // namespace

void bind_device_tensors(nb::module_& module) {
  module.def("gpu_of", [](const Engine& engine) {
    const Gpu gpu{engine::gpu_memory_of(engine)};
    return gpu.memory ? std::optional(gpu) : std::nullopt;
  });
  nb::class_<Gpu>(module, "Gpu")
      .def_prop_ro("ordinal", [](const Gpu& self) { return self.memory->ordinal(); })
      .def("tensor_from", &Gpu::tensor_from)
      .def("fence", [](const Gpu& self, std::uintptr_t stream) { return self.memory->fence(handle_of(stream)); })
      .def("capsule_of", &Gpu::capsule_of, nb::rv_policy::reference)
      .def("to_host", &Gpu::to_host, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace anybatch
