#include <bit>

#include "onnx/ops/common.hpp"

// Codes are the digits of a number, whose bits then fill the stored words. Both orders are little-endian.
namespace anybatch::onnx {
namespace {

/// 1, radix, radix^2, ...
Value powers(int64_t radix, int64_t count, DType dtype) {
  std::vector<int64_t> values{1};
  while (std::ssize(values) < count) values.push_back(values.back() * radix);
  return cast(integers(values), dtype);
}

/// Each number of the last axis as `count` digits in a row.
Value to_digits(const Value& x, int64_t radix, int64_t count) {
  const Value wide = radix > UINT8_MAX ? cast(x, DType::i64) : x;
  const Value digits = map(ScalarOp::rem, {unsqueeze(wide, x.rank()) / powers(radix, count, wide.dtype()),
                                           like(wide, static_cast<double>(radix))});
  return reshape(cast(digits, DType::u8), joined({sizes(x, 0, x.rank() - 1), {x.dim(-1) * count}}));
}

/// Each `count` digits of the last axis as one number. Missing digits are 0.
Value from_digits(const Value& digits, int64_t radix, int64_t count, DType dtype) {
  const int last = digits.rank() - 1;
  const int64_t length = ceil_div(digits.dim(last), count);
  const Value groups = reshape(pad_axis(digits, last, 0, length * count - digits.dim(last)),
                               joined({sizes(digits, 0, last), {length, count}}));
  return pick(sum(cast(groups, dtype) * powers(radix, count, dtype), {last + 1}), last + 1, 0);
}

struct Packing {
  explicit Packing(const NodeContext& node) {
    require(node.has("bits") != node.has("radix") && node.count("bits", 1) <= 8, "it takes 1 to 8 bits, or a radix");
    radix = node.has("bits") ? int64_t{1} << node.count("bits") : node.count("radix");
    group = node.has("bits") ? 1 : node.count("group_size");
    int64_t numbers = 1;
    for (int64_t i = 0; i < group; ++i) {
      require(radix >= 2 && radix <= 256 && numbers <= INT64_MAX / radix, "radix or group_size is out of range");
      numbers *= radix;
    }
    bits = static_cast<int64_t>(std::bit_width(static_cast<std::uint64_t>(numbers - 1)));
  }

  DType number_type() const { return bits <= 8 ? DType::u8 : DType::i64; }

  int64_t radix = 0;
  int64_t group = 0;
  int64_t bits = 0;  ///< Of a group.
};

int64_t bits_of(DType word) {
  require(word == DType::u8 || word == DType::u32, "the words must be uint8 or uint32");
  return word == DType::u8 ? 8 : 32;
}

Value lower_pack(const NodeContext& node) {
  const Packing packing(node);
  const int last = node.input(0).rank() - 1;
  const int axis = node.axis(last + 1, -1);
  const DType word = dtype_from_code(node.integer("output_type", 2));
  const Value numbers =
      from_digits(move_axis(node.input(0), axis, last), packing.radix, packing.group, packing.number_type());
  return move_axis(from_digits(to_digits(numbers, 2, packing.bits), 2, bits_of(word), word), last, axis);
}

Value lower_unpack(const NodeContext& node) {
  const Packing packing(node);
  const Value& words = node.input(0);
  const int last = words.rank() - 1;
  const int axis = node.axis(words.rank(), -1);
  const int64_t count = element_count(Shape{node.known_integer(1)});
  require(ceil_div(ceil_div(count, packing.group) * packing.bits, bits_of(words.dtype())) == words.dim(axis),
          "the count does not fit the number of words");
  const Value bits = to_digits(move_axis(words, axis, last), 2, bits_of(words.dtype()));
  const Value codes =
      to_digits(from_digits(bits, 2, packing.bits, packing.number_type()), packing.radix, packing.group);
  return move_axis(slice(codes, last, 0, count), last, axis);
}

}  // namespace

Operators packing_operators() {
  return {
      {"Pack", lower_pack, "axis bits group_size output_type radix"},
      {"Unpack", lower_unpack, "axis bits group_size radix", Trait::none, {1}},
  };
}

}  // namespace anybatch::onnx
