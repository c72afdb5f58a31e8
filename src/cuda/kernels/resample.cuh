// Resizes and normalises some images, with a thread for each pixel of their tensors. See base/resampling.hpp.
#pragma once

#include "base.cuh"

struct Run {
  int first, count, weights_at;
};

struct Taps {
  const Run* runs;
  const int* weights;
};

struct Job {
  void* tensor;
  const void* levels;
  Taps across, down;
  const u8* pixels;
  i64 row_bytes, image_channels, resized_height, resized_width;
  i64 height, width, top, left, channels, element_bytes, pad, channels_last, reversed, like_opencv;
};

/// The weighted mean of `byte_at` each source position, rounded to a byte as Pillow does.
template <class ByteAt>
INLINE int blend(const Taps& taps, int position, ByteAt byte_at) {
  constexpr int fraction_bits = 22;
  const Run run = taps.runs[position];
  int sum = 1 << (fraction_bits - 1);
  for (int k = 0; k < run.count; ++k) sum += taps.weights[run.weights_at + k] * byte_at(run.first + k);
  return min(max(sum >> fraction_bits, 0), 255);
}

/// OpenCV's two terms, each without its lowest `shift` bits.
template <class ValueAt>
INLINE int sum_of_pair(const Taps& taps, int position, int shift, ValueAt value_at) {
  const Run run = taps.runs[position];
  const int* weight = taps.weights + run.weights_at;
  return (weight[0] * value_at(run.first) >> shift) + (weight[1] * value_at(run.first + run.count - 1) >> shift);
}

INLINE int resized_byte(const Job& job, const u8* plane, int x, int y) {
  const auto row = [&](int number) {
    return [&, number](int column) { return plane[number * job.row_bytes + column * job.image_channels]; };
  };
  if (!job.like_opencv) return blend(job.down, y, [&](int number) { return blend(job.across, x, row(number)); });
  const auto across = [&](int number) { return sum_of_pair(job.across, x, 0, row(number)) >> 4; };
  return (sum_of_pair(job.down, y, 16, across) + 2) >> 2;
}

template <class Element>
INLINE void store_level(const Job& job, i64 place, int level) {
  static_cast<Element*>(job.tensor)[place] = static_cast<const Element*>(job.levels)[level];
}

struct Jobs {
  const Job* all;
  i64 blocks_each;
};

extern "C" __global__ void run(const Jobs jobs) {
  await_previous_kernel();
  const Job job = jobs.all[blockIdx.x / jobs.blocks_each];
  const i64 pixel = blockIdx.x % jobs.blocks_each * blockDim.x + threadIdx.x, area = job.height * job.width;
  const int y = pixel / job.width - job.top, x = pixel % job.width - job.left;
  const bool is_padding = y < 0 || y >= job.resized_height || x < 0 || x >= job.resized_width;
  for (int c = 0; c < job.channels && pixel < area; ++c) {
    const u8* plane = job.pixels + (job.image_channels == 1 ? 0 : job.reversed ? 2 - c : c);
    const int level = c * 256 + (is_padding ? job.pad : resized_byte(job, plane, x, y));
    const i64 place = job.channels_last ? pixel * job.channels + c : c * area + pixel;
    if (job.element_bytes == 1) store_level<u8>(job, place, level);
    if (job.element_bytes == 2) store_level<u16>(job, place, level);
    if (job.element_bytes == 4) store_level<u32>(job, place, level);
    if (job.element_bytes == 8) store_level<u64>(job, place, level);
  }
}
