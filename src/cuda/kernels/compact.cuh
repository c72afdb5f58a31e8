// Makes a strided array dense, with a thread for each element.
#pragma once

#include "base.cuh"

struct Strided {
  u8* to;
  const u8* from;
  i64 elements, element_bytes, rank;
  struct {
    i64 size, stride;
  } axes[frame_words];  ///< Innermost first.
};

template <class T>
INLINE void move_element(const Strided& array, i64 to, i64 from) {
  reinterpret_cast<T*>(array.to)[to] = reinterpret_cast<const T*>(array.from)[from];
}

extern "C" __global__ void run(const Strided array) {
  const i64 index = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  i64 rest = index, position = 0;
  for (int axis = 0; axis < array.rank; ++axis)
    position += take_counter(rest, array.axes[axis].size) * array.axes[axis].stride;
  await_previous_kernel();
  if (index >= array.elements) return;
  if (array.element_bytes == 1) move_element<u8>(array, index, position);
  if (array.element_bytes == 2) move_element<u16>(array, index, position);
  if (array.element_bytes == 4) move_element<u32>(array, index, position);
  if (array.element_bytes == 8) move_element<u64>(array, index, position);
}
