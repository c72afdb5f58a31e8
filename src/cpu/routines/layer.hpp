#pragma once

#include "cpu/routines/routine.hpp"
#include "interpreter/strip/ops.hpp"

namespace anybatch::cpu {

/// A convolution along one axis of its image.
struct ConvAxis {
  ConvAxis(const kernel::Conv& conv, int axis)
      : inputs(conv.image[axis + 1]),
        outputs(conv.result[axis + 1]),
        taps(conv.weights.shape()[axis + 1]),
        stride(conv.geometry.stride.at(axis)),
        dilation(conv.geometry.dilation.at(axis)),
        padding(conv.geometry.pad_before.at(axis)) {}

  /// The input position under a tap. It is outside [0, inputs) if the tap falls in the padding.
  int64_t input_at(int64_t output, int64_t tap) const { return output * stride + tap * dilation - padding; }
  bool is_inside(int64_t input) const { return input >= 0 && input < inputs; }
  /// The receptive field of `count` adjacent outputs.
  int64_t reach(int64_t count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  bool is_padded() const { return padding > 0 || reach(outputs) > inputs; }
  bool is_pointwise() const { return taps == 1 && stride == 1 && !is_padded(); }

  int64_t inputs;
  int64_t outputs;
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  int64_t padding;
};

/// The sizes of a convolution, and where its pixels are. The images of a SampleRange follow one another.
struct Layer {
  Layer(const Plan& plan, const kernel::Conv& conv)
      : y(conv, 0),
        x(conv, 1),
        images(conv.image[0]),
        channels(conv.image[3]),
        filters(conv.result[3]),
        groups(conv.geometry.groups),
        input(conv.input.buffer),
        first(conv.input.first),
        pitch(conv.input.pitch),
        dtype(plan.buffers[input].dtype),
        element_size(static_cast<int64_t>(size_of(dtype))) {}

  const std::byte* pixel(const SampleRange& range, int64_t image, int64_t row, int64_t column) const {
    const int64_t number = (image * y.inputs + row) * x.inputs + column;
    return range.read(input) + (number * pitch + first) * element_size;
  }

  int64_t output_pixel(int64_t image, int64_t row, int64_t column) const {
    return (image * y.outputs + row) * x.outputs + column;
  }

  int64_t group_channels() const { return channels / groups; }

  /// Whether the channels fill at least one SIMD vector on every instruction set.
  bool fills_a_vector() const { return channels >= strip::unit; }

  ConvAxis y;
  ConvAxis x;
  int64_t images;  ///< Of one sample.
  int64_t channels;
  int64_t filters;
  int64_t groups;
  int input;  ///< With `first` and `pitch`, the Columns that it reads.
  int64_t first;
  int64_t pitch;
  DType dtype;
  int64_t element_size;
};

}  // namespace anybatch::cpu
