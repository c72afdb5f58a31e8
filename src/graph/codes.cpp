#include "graph/codes.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <ranges>

#include "base/dtype.hpp"
#include "base/system/mapped_file.hpp"

namespace anybatch {
namespace {

using Axis = StoredCodes::Axis;

/// The same tensor. If it is part of a mapped file, its pages leave memory when it is dropped.
Tensor borrowed(const Tensor& tensor) {
  return {tensor, {nullptr, [tensor](const void*) { MappedFile::release(tensor.bytes()); }}};
}

CodeTensors borrowed(const CodeTensors& all) {
  return {borrowed(all.codes), borrowed(all.scales), borrowed(all.zeros)};
}

/// Takes an inner axis of `size` out of `outer`, unless that would cut across its blocks.
std::optional<Axis> split_off(Axis& outer, int64_t size) {
  const Axis whole = outer;
  if (whole.size % size != 0 || (size % whole.block != 0 && whole.block % size != 0)) return std::nullopt;
  outer = {whole.size / size, whole.stride * size, ceil_div(whole.block, size),
           whole.block_stride * ceil_div(size, whole.block)};
  return Axis{size, whole.stride, whole.block, whole.block_stride};
}

/// How many weights in a row are sure to share a block. None if all do.
std::optional<int64_t> block_along(const std::vector<Axis>& axes) {
  int64_t run = 1;
  for (const Axis& axis : std::views::reverse(axes)) {
    if (axis.block_stride != 0 && axis.block < axis.size)
      return run * (&axis == &axes.front() ? axis.block : std::gcd(axis.block, axis.size));
    run *= axis.size;
  }
  return std::nullopt;
}

struct Place {
  int64_t code = 0;
  int64_t block = 0;
};

std::vector<Place> places_along(const std::vector<Axis>& axes) {
  std::vector<Place> places(1);
  for (const Axis& axis : axes) {
    std::vector<Place> finer;
    for (const Place& outer : places) {
      for (int64_t i = 0; i < axis.size; ++i)
        finer.push_back({outer.code + i * axis.stride, outer.block + i / axis.block * axis.block_stride});
    }
    places = std::move(finer);
  }
  return places;
}

Tensor codes_by_filter(const StoredCodes& stored, const Tensor& codes, std::span<const Place> filters,
                       std::span<const Place> taps) {
  const int bits = stored.format.bits;
  const int per_word = 32 / bits;
  const int64_t words = ceil_div(std::ssize(taps), per_word);
  const Shape shape{std::ssize(filters), 4 * words};
  if (stored.is_dense() && !stored.is_signed && !stored.has_high_bits_first && element_count(shape) == codes.size() &&
      taps.size() % per_word == 0)
    return codes.reshaped(shape);

  constexpr std::size_t filters_at_once = 128;  // So that a transposed matrix is read in whole cache lines.
  const unsigned mask = (1U << bits) - 1;
  const unsigned flip = stored.is_signed ? 1U << (bits - 1) : 0;
  const int mirror = stored.has_high_bits_first ? 8 - bits : 0;
  const std::uint8_t* const from = codes.values<std::uint8_t>().data();
  Tensor result(DType::u8, shape);
  std::byte* const to = result.mutable_bytes().data();
  for (std::size_t first = 0; first < filters.size(); first += filters_at_once) {
    for (int64_t word = 0; word < words; ++word) {
      const auto own = taps.subspan(word * per_word, std::min<int64_t>(per_word, std::ssize(taps) - word * per_word));
      for (std::size_t filter = first; filter < std::min(first + filters_at_once, filters.size()); ++filter) {
        std::uint32_t fields = 0;
        for (const Place& tap : std::views::reverse(own)) {
          const int64_t bit = (filters[filter].code + tap.code) * bits;
          fields = fields << bits | ((from[bit >> 3] >> ((bit & 7) ^ mirror) & mask) ^ flip);
        }
        std::memcpy(to + 4 * (filter * words + word), &fields, 4);
      }
    }
  }
  return result;
}

/// Scales or zeros.
Tensor blocks_by_filter(const Tensor& numbers, std::span<const Place> filters, std::span<const Place> taps,
                        int64_t block) {
  Tensor result(numbers.dtype(), {std::ssize(filters), ceil_div(std::ssize(taps), block)});
  visit_dtype(numbers.dtype(), [&]<class T>(std::type_identity<T>) {
    const std::span<const T> from = numbers.values<T>();
    T* to = result.mutable_values<T>().data();
    for (const Place& filter : filters) {
      for (std::size_t tap = 0; tap < taps.size(); tap += block) *to++ = from[filter.block + taps[tap].block];
    }
  });
  return result;
}

/// A u8 is a position in `table`, if there is one.
std::vector<float> floats_of(const Tensor& numbers, const std::vector<float>& table = {}) {
  std::vector<float> floats(numbers.size());
  visit_dtype(numbers.dtype(), [&]<class T>(std::type_identity<T>) {
    std::ranges::transform(numbers.values<T>(), floats.begin(), [&](T number) {
      if constexpr (std::is_class_v<T>) {
        return to_float(number);
      } else {
        return table.empty() ? static_cast<float>(number) : table[static_cast<std::size_t>(number)];
      }
    });
  });
  return floats;
}

}  // namespace

int64_t BlockCodes::bytes() const {
  const auto of_a_block = static_cast<int64_t>(size_of(scale_type) + (zero_type ? size_of(*zero_type) : 0));
  return filters * (4 * words() + blocks() * of_a_block);
}

std::optional<std::vector<std::vector<Axis>>> StoredCodes::axes_by(const Shape& shape) const {
  std::vector<Axis> left = axes;
  std::erase_if(left, [](const Axis& axis) { return axis.size == 1; });
  std::vector<std::vector<Axis>> groups(shape.size());
  for (std::size_t i = shape.size(); i-- > 0;) {
    for (int64_t wanted = shape[i]; wanted > 1; wanted /= groups[i].front().size) {
      const bool is_whole = wanted % left.back().size == 0;
      const std::optional<Axis> taken = is_whole ? left.back() : split_off(left.back(), wanted);
      if (!taken) return std::nullopt;
      if (is_whole) left.pop_back();
      groups[i].insert(groups[i].begin(), *taken);
    }
  }
  return groups;
}

bool StoredCodes::is_dense() const {
  int64_t stride = 1;
  for (const Axis& axis : std::views::reverse(axes)) {
    if (axis.size > 1 && axis.stride != stride) return false;
    stride *= axis.size;
  }
  return true;
}

std::optional<BlockCodes> StoredCodes::as_filters(const Shape& shape) const {
  const bool are_powers_of_two = format.bits == 8 && !format.values.empty() && format.fraction_bits == 0;
  if (shape.empty() || are_powers_of_two) return std::nullopt;
  const int64_t depth = element_count(shape) / shape[0];
  const auto groups = axes_by({shape[0], depth});
  if (!groups) return std::nullopt;
  const int64_t block = block_along(groups->back()).value_or(round_up(depth, 32));
  if (block % 8 != 0 || block * format.bits % 32 != 0) return std::nullopt;
  const auto rearranged = [stored = *this, groups = *groups, block] {
    const CodeTensors given = borrowed(stored.make());
    const std::vector<Place> filters = places_along(groups.front());
    const std::vector<Place> taps = places_along(groups.back());
    return CodeTensors{codes_by_filter(stored, given.codes, filters, taps),
                       blocks_by_filter(given.scales, filters, taps, block),
                       stored.format.zero_type ? blocks_by_filter(given.zeros, filters, taps, block) : Tensor()};
  };
  return BlockCodes{format, shape[0], depth, block, rearranged};
}

float StoredCodes::largest_magnitude() const {
  const CodeTensors given = borrowed(make());
  const std::vector<float> scales = floats_of(given.scales, format.scale_values);
  const std::vector<float> zeros = floats_of(given.zeros);
  auto highest = static_cast<float>(format.values.empty() ? (1 << format.bits) - 1 : 0);
  for (const float value : format.values) {
    if (std::isfinite(value)) highest = std::max(highest, std::abs(value));
  }
  float largest = 0;
  for (std::size_t i = 0; i < scales.size(); ++i) {
    const float zero = format.zero_type ? zeros[i] : static_cast<float>(format.common_zero);
    largest = std::max(largest, std::abs(scales[i]) * std::max(std::abs(zero), std::abs(highest - zero)));
  }
  return largest;
}

}  // namespace anybatch
