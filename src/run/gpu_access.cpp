#include "run/gpu_access.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/rows.hpp"

namespace anybatch::engine {

void GpuAccess::check(std::span<const std::byte> bytes, Memory where) const {
  if (where == Memory::host) return;
  if (memory != nullptr) return memory->check(bytes);
  throw Error(ErrorKind::bad_input, "only a run of an engine on a GPU can use memory on a GPU",
              "use memory on the host, or set device to cuda");
}

Tensor GpuAccess::allocate(DType dtype, const Shape& shape, Memory where) const {
  return where == Memory::host ? Tensor(dtype, shape) : memory->allocate(dtype, shape, stream);
}

void GpuAccess::copy(const TensorView& from, Tensor to) const {
  if (!is_on_gpu(from) && !is_on_gpu(to)) {
    std::copy_n(from.bytes().data(), from.bytes().size(), to.mutable_bytes().data());
    return;
  }
  memory->copy(to.mutable_bytes(), from.bytes(), stream);
  if (from.memory() != to.memory()) memory->wait(stream);  // The host's side is read, or freed, next.
}

Tensor GpuAccess::moved_to(Memory where, const Tensor& tensor) const {
  if (tensor.memory() == where) return tensor;
  Tensor moved = allocate(tensor.dtype(), tensor.shape(), where);
  copy(tensor, moved);
  return moved;
}

Tensor GpuAccess::stacked(std::span<const Tensor> tensors) const {
  if (tensors.size() == 1 || tensors.front().size() == 0 || std::ranges::none_of(tensors, is_on_gpu))
    return stack(tensors);
  std::vector<Tensor> rows;
  for (const Tensor& tensor : tensors) rows.push_back(moved_to(Memory::gpu, tensor));
  Tensor all = allocate(rows.front().dtype(), with_axis(rows.front().shape(), 0, std::ssize(rows)), Memory::gpu);
  memory->gather(all.mutable_bytes(), rows, stream);
  return all;
}

}  // namespace anybatch::engine
