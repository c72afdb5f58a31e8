#include "sample_graphs.hpp"

#include <algorithm>
#include <cmath>

#include "builder/functions.hpp"
#include "builder/lazy_constants.hpp"

namespace anybatch::samples {
namespace {

using enum DType;

struct Builder {
  Graph graph;
  unsigned seed = 1000;

  Value in(const Sizes& shape, DType dtype = f32) { return graph.inputs.emplace_back(input({dtype, shape})); }
  Value weights(const Shape& shape, DType dtype = f32) { return constant(random_tensor(dtype, shape, ++seed)); }
  void out(const Value& value) { graph.outputs.push_back(value); }

  Value conv(const Value& x, int64_t filters, int64_t height, int64_t width, const op::Conv& geometry = {}) {
    const int64_t channels = x.dim(3) / geometry.groups;
    const double scale = 1 / std::sqrt(static_cast<double>(height * width * channels));
    if (x.dtype() == f32)
      return anybatch::conv(x, weights({filters, height, width, channels}) * scale, geometry) + weights({filters});
    const Value sums = cast(anybatch::conv(x, weights({filters, height, width, channels}, i8), geometry), f32);
    return map(ScalarOp::fma, {sums, weights({filters}) * (scale / 200), weights({filters}) * 20});
  }
  Value same(const Value& x, int64_t filters, int64_t size, int64_t stride = 1, int64_t groups = 1) {
    const int64_t half = size / 2;
    return conv(x, filters, size, size, {{stride, stride}, {1, 1}, {half, half}, {half, half}, groups});
  }
  /// A convolution whose weights are quantized in blocks.
  Value coded(const Value& x, int64_t filters, const CodeFormat& format, int64_t block, int64_t size = 1) {
    const int64_t depth = size * size * x.dim(3);
    const Shape blocks{filters, ceil_div(depth, block)};
    const int count = 1 << format.bits;
    const Value scales = format.scale_type == u8
                             ? weights(blocks, u8)
                             : cast(weights(blocks) / (count * std::sqrt(depth)), format.scale_type);
    const Value zeros = format.zero_type ? cast(abs(weights(blocks)) * 2 + 1, *format.zero_type)
                                         : full(f32, blocks, format.common_zero);
    const CodeTensors parts{random_tensor(u8, {ceil_div(filters * depth * format.bits, 8)}, ++seed), *scales.constant(),
                            *zeros.constant()};
    const Tensor real_scales = *cast(scales, f32).constant();
    const Tensor real_zeros = *cast(zeros, f32).constant();
    Tensor values(f32, {filters, size, size, depth / size / size});
    for (int64_t i = 0; i < values.size(); ++i) {
      const int64_t at = i / depth * blocks[1] + i % depth / block;
      const int code = parts.codes.values<std::uint8_t>()[i * format.bits / 8] >> (i * format.bits % 8) & (count - 1);
      const float value = format.values.empty() ? static_cast<float>(code) : format.values[code];
      const float scale = real_scales.values<float>()[at];
      values.mutable_values<float>()[i] = (value - real_zeros.values<float>()[at]) *
                                          (format.scale_type == u8 ? format.scale_values[std::lround(scale)] : scale);
    }
    const StoredCodes stored{
        format, {{filters, depth, 1, blocks[1]}, {depth, 1, block, 1}}, [own = parts] { return own; }};
    return anybatch::conv(
        x, lazy_constant({f32, values.shape()}, {std::to_string(seed), [values] { return values; }, stored}),
        {.pad_before = {size / 2, size / 2}, .pad_after = {size / 2, size / 2}});
  }
  /// A convolution as ONNX has it, channels first.
  Value planar(const Value& x, int64_t filters, int64_t size, int64_t stride = 1) {
    return permute(same(permute(x, {0, 2, 3, 1}), filters, size, stride), {0, 3, 1, 2});
  }
};

Value relu(const Value& x) { return max(x, 0.0); }
Value silu(const Value& x) { return x * map(ScalarOp::sigmoid, {x}); }

Value softmax(const Value& x, int axis) {
  const Value e = exp(x - reduce(ReduceOp::max, x, {axis}));
  return e / reduce(ReduceOp::sum, e, {axis});
}

Value normalized(const Value& x, const Axes& axes) {
  const Value centred = x - mean(x, axes);
  return centred / sqrt(mean(centred * centred, axes) + 1e-5);
}

Value max_pool(const Value& x, int first_axis, int64_t size, int64_t stride) {
  Shape border(4, 0);
  border[first_axis] = border[first_axis + 1] = size / 2;
  const Value padded = pad(x, border, border, identity(ReduceOp::max, x.dtype()));
  const Value pooled =
      reduce(ReduceOp::max, sliding_windows(padded, first_axis, {{size, stride}, {size, stride}}), {4, 5});
  return reshape(pooled, {pooled.shape().begin(), pooled.shape().begin() + 4});
}

Graph residual_network() {
  Builder b;
  const Value stem = b.planar(b.in({1, 3, 61, 67}), 64, 7, 2) * b.weights({64, 1, 1}) + b.weights({64, 1, 1});
  const Value x = max_pool(relu(stem), 2, 3, 2);
  const Value inner = relu(b.planar(relu(b.planar(x, 64, 1)), 64, 3));
  const Value y = relu(b.planar(inner, 256, 1) + b.planar(x, 256, 1));
  const Value z = relu(b.planar(relu(b.planar(y, 128, 3, 2)), 320, 3) + b.planar(y, 320, 1, 2));
  b.out(matmul(reshape(mean(z, {2, 3}), {1, 320}), b.weights({320, 1000})) + b.weights({1000}));
  return b.graph;
}

Graph odd_convolutions() {
  Builder b;
  const Value x = silu(b.same(b.in({2, 13, 17, 5}), 24, 3));
  const Value y = b.conv(x, 136, 2, 3, {{3, 2}, {2, 1}, {0, 2}, {3, 1}});
  b.out(b.same(relu(y), 85, 1));
  const Value dilated = b.conv(x, 40, 3, 3, {{1, 1}, {2, 3}, {2, 3}, {1, 2}});
  b.out(b.conv(dilated, 7, 1, 5, {{1, 1}, {1, 1}, {0, 0}, {0, 4}}));
  b.out(b.conv(x, 16, 1, 1, {{9, 9}}));
  b.out(b.same(x, 48, 3, 1, 3) * b.in({2, 13, 17, 48}));
  return b.graph;
}

/// Images that are wide enough for a halo along their lines, with weights that stay in shared memory or pass through
/// it.
Graph wide_images() {
  Builder b;
  const Value x = relu(b.same(b.in({1, 7, 53, 3}), 16, 9));
  const Value y = relu(b.conv(x, 136, 3, 2, {{1, 1}, {2, 3}, {1, 3}, {0, 2}}));
  b.out(b.same(y, 64, 3));
  return b.graph;
}

Graph depthwise_convolutions() {
  Builder b;
  const Value x = min(relu(b.same(b.in({1, 19, 23, 16}), 48, 1)), 6.0);
  const Value y = silu(b.same(x, 48, 5, 2, 48));
  const Value gate = map(ScalarOp::sigmoid, {b.same(mean(y, {1, 2}), 48, 1)});
  b.out(b.same(y * gate, 16, 1));
  b.out(b.conv(slice(x, 3, 6, 10), 10, 3, 3, {{1, 1}, {2, 2}, {2, 1}, {0, 2}, 10}));
  b.out(b.same(x, 96, 3, 1, 48));
  return b.graph;
}

/// Groups that are merged, that fill a tile as they are, and a depthwise filter that is too wide for its kernel.
Graph grouped_convolutions() {
  Builder b;
  const Value x = relu(b.same(b.in({1, 11, 13, 16}), 192, 1));
  b.out(b.same(relu(b.same(x, 192, 3, 1, 48)), 128, 3, 2, 2));
  b.out(b.same(x, 64, 1, 1, 4));
  b.out(b.same(b.same(x, 72, 1), 72, 3, 2, 3));
  b.out(b.conv(reshape(x, {1, 1, 143, 192}), 192, 1, 31, {{1, 2}, {1, 1}, {0, 15}, {0, 12}, 192}));
  return b.graph;
}

/// Each width of code, with and without zero points, and with a K that fills part of a step or several bursts.
Graph coded_weights() {
  Builder b;
  const Value x = silu(b.coded(b.in({1, 1, 5, 96}), 1216, {.bits = 4, .common_zero = 8}, 32));
  const Value y = b.coded(x, 48, {.bits = 4, .zero_type = f32}, 64);
  b.out(b.coded(y, 37, {.bits = 2, .scale_type = bf16, .common_zero = 2}, 16));
  b.out(b.coded(y, 70, {.bits = 8, .zero_type = u8}, 8));
  return b.graph;
}

/// Codes with a table, with scales that are codes too, and 8-bit floats under a window and with a K that ends in a
/// word.
Graph coded_floats() {
  CodeFormat table{.bits = 4, .scale_type = u8};
  CodeFormat e4m3{.bits = 8, .fraction_bits = 3, .exponent_bias = 7, .scale_type = f16};
  for (int code = 0; code < 256; ++code) {
    if (code < 16) table.values.push_back(std::sin(static_cast<float>(code + 1)));
    table.scale_values.push_back(static_cast<float>(code + 1) / 2048);
    const int exponent = code / 8 % 16;
    const float size = std::ldexp(static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
    e4m3.values.push_back(code < 128 ? size : -size);
  }
  Builder b;
  const Value x = b.coded(b.in({1, 3, 5, 400}), 40, table, 16);
  b.out(b.coded(b.coded(x, 27, e4m3, 384, 3), 20, e4m3, 32));
  b.out(b.coded(x, 50, e4m3, 32));
  return b.graph;
}

Graph joined_branches() {
  Builder b;
  const Value image = b.in({1, 3, 24, 20});
  const Value quarters =
      concat({slice(slice(image, 2, 0, 12, 2), 3, 0, 10, 2), slice(slice(image, 2, 1, 12, 2), 3, 1, 10, 2)}, 1);
  const Value x = silu(b.planar(quarters, 32, 3));
  const Value joined = concat({x, max_pool(x, 2, 5, 1), silu(b.planar(x, 24, 3))}, 1);
  const Value shuffled = reshape(permute(reshape(joined, {1, 2, 44, 12, 10}), {0, 2, 1, 3, 4}), {1, 88, 12, 10});
  const Value small = b.planar(slice(shuffled, 1, 44, 44), 16, 3, 2);
  const Value large = reshape(broadcast_to(reshape(small, {1, 16, 6, 1, 5, 1}), {1, 16, 6, 2, 5, 2}), {1, 16, 12, 10});
  const Value features = concat({large, joined}, 1);
  const Value head = concat({b.planar(features, 4, 1), map(ScalarOp::sigmoid, {b.planar(features, 9, 1)})}, 1);
  b.out(permute(concat({reshape(head, {1, 13, 120}), reshape(b.planar(small, 13, 1), {1, 13, 30})}, 2), {0, 2, 1}));
  return b.graph;
}

Graph integer_convolutions() {
  Builder b;
  const Value stem = saturate(b.same(b.in({1, 45, 39, 3}, i8), 64, 7, 2), u8);
  const Value x = max_pool(stem, 1, 3, 2);
  const Value inner = saturate(b.same(saturate(b.same(x, 40, 1), i8), 64, 3), u8);
  const Value shortcut = saturate(b.same(x, 160, 1), i8);
  const Value y = saturate(map(ScalarOp::fma, {cast(shortcut, f32), scalar(f32, 0.37), b.same(inner, 160, 1)}), u8);
  b.out(saturate(b.same(saturate(b.same(y, 160, 3, 2, 160), i8), 30, 1), i8));
  b.out(b.same(y, 21, 3, 2));
  b.out(anybatch::conv(y, b.weights({12, 1, 1, 40}, i8), {.groups = 4}));
  return b.graph;
}

/// 1x1 convolutions after a strided copy, after a gate and after each other, which a back end may run as one kernel.
Graph bottlenecks(DType dtype) {
  Builder b;
  const auto active = [&](const Value& x) { return dtype == f32 ? relu(x) : saturate(x, u8); };
  const Value x = active(b.same(b.in({1, 25, 21, 32}, dtype), 256, 1));
  const Value inner = active(b.same(active(b.same(x, 64, 1)), 128, 3, 2));
  const Value y = active(b.same(concat({inner, slice(slice(x, 1, 0, 13, 2), 2, 0, 11, 2)}, 3), 256, 1));
  const Value z = active(b.same(active(b.same(y, 128, 1)), 256, 1) + cast(y, f32) * 0.5);
  const Value wide = cast(active(b.same(z, 144, 1)), f32);
  const Value gated = wide * (reduce(ReduceOp::max, wide, {1, 2}) * b.weights({144}) * (dtype == f32 ? 0.25 : 0.005));
  b.out(b.same(active(b.same(dtype == f32 ? gated : saturate(gated, i8), 64, 1)), 21, 1));
  return b.graph;
}

/// What a back end may join to a convolution: a pool or a mean after it, and a second layer on one row.
Graph joined_layers(DType dtype) {
  Builder b;
  const auto active = [&](const Value& x) { return dtype == f32 ? relu(x) : saturate(x, u8); };
  const Value wide = max_pool(active(b.same(b.in({1, 6, 100, 16}, dtype), 80, 3)), 1, 3, 2);
  const Value narrow = max_pool(active(b.conv(wide, 32, 1, 3)), 1, 3, 2);
  const Value average = mean(relu(b.same(narrow, 200, 1)), {1, 2}) * (dtype == f32 ? 1 : 0.02);
  const Value gate = map(ScalarOp::sigmoid, {b.same(silu(b.same(average, 24, 1)), 136, 1)});
  b.out(b.same(relu(b.same(gate, 128, 1)), 37, 1));
  return b.graph;
}

/// Products of two computed matrices in each layout, and those whose K is cut.
Graph computed_products() {
  Builder b;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return tanh(b.in({2, rows, 1}) + b.weights({rows, columns}));
  };
  const auto times = [&](const Value& left, const Value& right) {
    return matmul(left, right) / std::sqrt(left.dim(2).number());
  };
  const Value wide = matrix(72, 200);
  b.out(times(wide, transposed(matrix(130, 200))));
  b.out(times(transposed(wide), matrix(72, 40)));
  b.out(times(times(matrix(35, 72), wide), matrix(200, 264)));
  b.out(times(transposed(matrix(37, 136)), transposed(matrix(21, 37))));
  b.out(times(matrix(40, 72), b.weights({2, 72, 136})));
  const Value features = matrix(2100, 24);
  b.out(times(transposed(features), features));
  b.out(b.same(reshape(matrix(65, 64), {1, 1, 1, 8320}), 20, 1));
  return b.graph;
}

/// Biases that are gathered by relative position, clipped, from products of the queries and of the keys.
Graph gathered_biases() {
  Builder b;
  for (const auto& [length, width] : {std::pair<int64_t, int64_t>{75, 16}, {192, 64}}) {
    const Sizes scores{2, length, length};
    const auto heads = [&, shape = Sizes{length, 2, width}, x = b.in({length, 16})] {
      return permute(reshape(matmul(x, b.weights({16, 2 * shape[2]}) / 4), shape), {1, 0, 2});
    };
    const auto bias = [&](const Value& rows, const Value& places) {
      return take_along(matmul(rows, b.weights({2, rows.dim(2), 64}) / 2), broadcast_to(places, scores), 2);
    };
    const Value queries = heads();
    const Value keys = heads();
    const Value distances = clamp(reshape(iota(length), {1, length, 1}) - iota(length) + 32.0, 0, 63);
    const Value scattered = cast(clamp(b.weights({1, length, length}) * 20 + 32, 0, 63), i64);
    const Value biases = bias(queries, width == 64 ? distances : scattered) + transposed(bias(keys, distances));
    b.out(matmul(softmax((matmul(queries, transposed(keys)) + biases) / 12, 2), heads()));
  }
  return b.graph;
}

Graph attention() {
  Builder b;
  const Value tokens = gather(b.weights({4, 96}), wrap_indices(b.in({1, 37}, i64), 4), 0) + b.in({1, 37, 96});
  const Value x = normalized(tokens, {2}) * b.weights({96}) + b.weights({96});
  const auto heads = [&](const Axes& order) {
    return permute(reshape(matmul(x, b.weights({96, 96}) / 15), {1, 37, 3, 32}), order);
  };
  const Value mask = cast(less(b.in({1, 1, 1, 37}), scalar(f32, -1)), f32) * -1e12;
  const Value scores = matmul(heads({0, 2, 1, 3}), heads({0, 2, 3, 1})) / 6 + mask;
  const Value mixed = reshape(permute(matmul(softmax(scores, 3), heads({0, 2, 1, 3})), {0, 2, 1, 3}), {1, 37, 96});
  b.out(matmul(mixed, b.weights({96, 96}) / 10) + tokens);
  b.out(matmul(b.weights({5, 37}), x));

  // Across two sequences, with heads of odd widths, scaled operands, and rows that are wholly masked out.
  const Value memory = b.in({2, 150, 16});
  const Value queries = matmul(b.in({2, 70, 16}), b.weights({16, 24}) / 4) * 0.4;
  const Value keys = permute(matmul(memory, b.weights({16, 24}) / 4), {0, 2, 1}) * 0.4;
  const Value hidden = less(b.in({70, 1}) + b.in({70, 150}) * 0.3, scalar(f32, -1));
  const Value weights = softmax(where(hidden, scalar(f32, -HUGE_VAL), matmul(queries, keys)), 2);
  const Value is_nan = map(ScalarOp::bit_not, {equal(weights, weights)});
  b.out(matmul(where(is_nan, scalar(f32, 0), weights), matmul(memory, b.weights({16, 72}) / 4)));

  // With keys that fill their tiles exactly.
  const auto projected = [&, text = b.in({1, 128, 16})] { return matmul(text, b.weights({16, 16}) / 4); };
  const Value turned = permute(projected(), {0, 2, 1});
  const Value shares = softmax(matmul(projected(), turned) / 4, 2);
  b.out(matmul(shares, projected()));

  // Two queries over keys that are split, the last run being short.
  const Value cache = b.in({2, 600, 16});
  b.out(matmul(softmax(matmul(b.in({2, 2, 16}), permute(cache, {0, 2, 1})) / 4, 2), cache) + b.weights({16}));
  return b.graph;
}

/// Masks that hide whole tiles: a causal window, and one from the input that also leaves some rows nothing to see.
Graph masked_attention() {
  constexpr int64_t length = 330;
  Builder b;
  const Value x = b.in({1, length, 16});
  const auto attend = [&](const Value& mask, int64_t width) {
    const auto heads = [&](const Axes& order) {
      return permute(reshape(matmul(x, b.weights({16, 2 * width}) / 4), {1, length, 2, width}), order);
    };
    const Value queries = heads({0, 2, 1, 3});
    const Value scores = matmul(queries, heads({0, 2, 3, 1})) / 8 + mask;
    b.out(matmul(softmax(scores, 3), heads({0, 2, 1, 3})));
  };
  const Value keys = cast(iota(length), f32);
  const Value distance = reshape(keys, {length, 1}) - keys;
  const Value window = less(abs(distance - 100), scalar(f32, 100.5));
  attend(where(window, scalar(f32, 0), scalar(f32, -HUGE_VAL)), 64);
  const Value seen = map(ScalarOp::bit_and, {less(scalar(f32, 0), distance + 1), less(abs(b.in({1})) * 100, keys)});
  attend(where(seen, scalar(f32, 0), scalar(f32, std::numeric_limits<float>::lowest())), 128);
  return b.graph;
}

/// Heads too wide for the queries to stay in registers, and in f32 for whole tiles of keys. The first is causal.
Graph wide_attention() {
  constexpr int64_t length = 135;
  Builder b;
  const Value x = b.in({1, length, 16});
  const auto projected = [&](int64_t width) { return matmul(x, b.weights({16, width}) / 4); };
  const auto scores = [&](int64_t depth) {
    const Value queries = projected(depth);
    return matmul(queries, permute(projected(depth), {0, 2, 1})) / 16;
  };
  const Value keys = cast(iota(length), f32);
  const Value mask = where(less(reshape(keys, {length, 1}), keys), scalar(f32, -HUGE_VAL), scalar(f32, 0));
  const Value weights = softmax(scores(256) + mask, 2);
  b.out(matmul(weights, projected(256)));
  const Value shares = softmax(scores(160), 2);
  b.out(matmul(shares, projected(200)));
  return b.graph;
}

/// The first layer sums small whole numbers, so its codes are the same on any device. The others' sums have only FP8's
/// 14 bits. An offset brings those within f32's tolerance, and still shows any change in their order.
Graph fp8_convolutions() {
  Builder b;
  const auto e4m3 = [](const Value& x) { return map(ScalarOp::nearest_e4m3, {x}); };
  const auto whole = [](const Value& x) { return map(ScalarOp::round, {x}); };
  const auto layer = [&](const Value& x, int64_t filters, int64_t size, int64_t stride = 1) {
    const op::Conv geometry{{stride, stride}, {1, 1}, {size / 2, size / 2}, {size / 2, size / 2}};
    return conv(x, e4m3(whole(b.weights({filters, size, size, x.dim(3)}) * 2)), geometry);
  };
  const Value image = e4m3(whole(b.in({1, 9, 11, 20}) * 3));
  const Value wide = e4m3(relu(layer(image, 272, 1)) / 64);
  b.out(layer(wide, 48, 3) / 32 + 64);  // Promoted, with a halo too.
  b.out(layer(e4m3(b.in({1, 1, 37, 2500}) * 3), 200, 1) / 256 + 64);
  b.out(layer(wide, 24, 1, 9) / 8 + 64);  // Too long a stride for TMA.
  return b.graph;
}

Graph reductions() {
  Builder b;
  b.out(softmax(b.in({3, 1000}), 1));
  b.out(softmax(b.in({5, 7, 6}), 1));
  b.out(softmax(b.in({301, 2}), 1));
  b.out(normalized(b.in({1, 40, 30, 12}), {1, 2}));
  b.out(normalized(b.in({2, 9, 4100}), {1, 2}));
  b.out(reduce(ReduceOp::min, b.in({3, 50, 4}, i8), {1}));
  b.out(reduce(ReduceOp::sum, b.in({70, 3, 5}, i64), {0, 2}));
  b.out(reduce(ReduceOp::product, b.in({4, 9}, f64), {1}));
  b.out(reduce(ReduceOp::max, b.in({2, 300}, boolean), {1}));
  b.out(mean(b.in({6, 64}, f16), {1}));
  b.out(normalized(b.in({1, 4200, 2, 4}), {1, 3}));
  b.out(normalized(b.in({1, 4099, 8}) + 3, {1}));
  b.out(reduce(ReduceOp::max, b.in({2, 33000}) - 9, {1}));
  b.out(permute(softmax(b.in({50, 21}), 1), {1, 0}));
  b.out(max_pool(b.in({1, 2, 9, 11}), 2, 3, 1));
  return b.graph;
}

Graph moves_and_orders() {
  Builder b;
  const Value x = b.in({6, 8});
  const Value indices = wrap_indices(b.in({11}, i32), 6);
  b.out(x);
  b.out(x);
  b.out(b.weights({3}));
  b.out(slice(x, 0, 0, 0));
  b.out(slice(pad(x + 1, {2, 1}, {0, 3}, literal(f32, 7)), 1, 10, 5, -2));
  b.out(gather(permute(x, {1, 0}), indices, 1) * b.graph.inputs.emplace_back(input({f32, {11}}, true)));
  b.out(gather(gather(b.in({6, 6, 8}), indices, 0), indices, 1));
  b.out(apply(op::Scatter{}, {x, indices, b.in({11, 8})}));
  b.out(apply(op::Scatter{false, ReduceOp::sum}, {x, indices, b.in({11, 8})}));
  b.out(apply(op::Scan{ReduceOp::sum}, {b.in({300, 5}, i32)}));
  const Value many_indices = wrap_indices(b.in({4500}, i32), 6);
  b.out(apply(op::Scatter{}, {x, many_indices, b.in({4500, 8})}));
  b.out(apply(op::Scatter{false, ReduceOp::max}, {b.in({6, 1}, i8), many_indices, b.in({4500, 1}, i8)}));
  b.out(apply(op::Scan{ReduceOp::sum}, {b.in({2, 9000}, i32)}));
  b.out(apply(op::TopK{3}, {log(x)}));
  b.out(apply(op::TopK{70}, {b.in({1, 20000})}));
  b.out(apply(op::TopK{1500, false}, {b.in({2, 5000}, f16)}));
  b.out(apply(op::TopK{300}, {b.in({1, 700}, i64)}));
  b.out(apply(op::TopK{1100}, {b.in({1, 9000}, i64)}));
  return b.graph;
}

/// Few candidates and many, with ties, NaN, every cap, and so much overlap that it takes several rounds.
Graph suppressions() {
  Builder b;
  const auto suppress = [&](const op::Nms& rule, const Value& boxes, const Value& scores) {
    b.out(apply(rule, {boxes, scores, reshape(reduce(ReduceOp::max, scores, {2}), {scores.dim(0), scores.dim(1)})}));
  };
  const Value boxes = b.in({2, 1300, 1, 4});
  const Value scores = b.in({2, 1300, 7});
  const Value tied = map(ScalarOp::round, {scores * 2});
  suppress({.limit = 100, .least_score = 3, .most_overlap = 0.5}, boxes, scores);
  suppress({.limit = 700, .least_score = -9, .most_overlap = 0.1F, .background = 2, .most_candidates = 5000}, boxes,
           tied);
  suppress({.limit = 40, .most_overlap = 0.3F, .across_classes = true}, boxes, sqrt(tied));
  suppress({.limit = 300, .most_overlap = 0.4F, .most_of_a_class = 150, .area_margin = 1, .overlap_margin = 1},
           b.in({2, 1300, 7, 4}), tied + b.weights({7}));
  suppress({.limit = 1200, .least_score = -9, .most_overlap = 0.6F}, b.in({1, 9000, 1, 4}), b.in({1, 9000, 1}));
  suppress({.limit = 5, .least_score = -1, .most_overlap = 0.2F}, b.in({1, 3, 1, 4}), b.in({1, 3, 1}));
  return b.graph;
}

Graph scalar_functions() {
  Builder b;
  const auto join_all = [&](DType dtype, ScalarOp first, ScalarOp last) {
    const Value x = b.in({24}, dtype);
    const Value y = b.in({24}, dtype);
    std::vector<Value> results;
    for (auto op = first; op <= last; op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
      results.push_back(cast(arity(op) == 1 ? map(op, {x}) : map(op, {x, y}), dtype));
    }
    b.out(concat(results, 0));
  };
  join_all(f32, ScalarOp::neg, ScalarOp::atanh);
  join_all(f64, ScalarOp::sqrt, ScalarOp::erf);
  for (const DType dtype : {f32, i32, i8}) join_all(dtype, ScalarOp::add, ScalarOp::max);
  join_all(u8, ScalarOp::bit_and, ScalarOp::less_equal);
  join_all(boolean, ScalarOp::bit_not, ScalarOp::bit_not);
  const Value x = b.in({24}) * 30;
  for (const DType dtype : {boolean, i16, i64, f16, bf16, f64}) b.out(cast(x, dtype));
  for (const DType dtype : {u8, i8, i16}) b.out(saturate(x * 5, dtype));
  return b.graph;
}

}  // namespace

const std::vector<Sample>& all() {
  static const std::vector<Sample> samples{{"residual_network", residual_network, true},
                                           {"odd_convolutions", odd_convolutions, true},
                                           {"wide_images", wide_images, true},
                                           {"depthwise_convolutions", depthwise_convolutions, true},
                                           {"grouped_convolutions", grouped_convolutions, true},
                                           {"coded_weights", coded_weights, true},
                                           {"coded_floats", coded_floats, true},
                                           {"joined_branches", joined_branches, true},
                                           {"integer_convolutions", integer_convolutions, true},
                                           {"bottlenecks", [] { return bottlenecks(f32); }, true},
                                           {"integer_bottlenecks", [] { return bottlenecks(u8); }},
                                           {"joined_layers", [] { return joined_layers(f32); }, true},
                                           {"joined_integer_layers", [] { return joined_layers(u8); }},
                                           {"computed_products", computed_products, true},
                                           {"gathered_biases", gathered_biases, true},
                                           {"attention", attention, true},
                                           {"masked_attention", masked_attention, true},
                                           {"wide_attention", wide_attention, true},
                                           {"fp8_convolutions", fp8_convolutions},
                                           {"reductions", reductions},
                                           {"moves_and_orders", moves_and_orders},
                                           {"suppressions", suppressions},
                                           {"scalar_functions", scalar_functions}};
  return samples;
}

Graph encoder(Size length) {
  Builder b;
  const Value tokens = gather(b.weights({4, 64}), wrap_indices(b.in({1, length}, i64), 4), 0);
  const Value x = reshape(b.same(reshape(normalized(tokens, {2}), {1, 1, length, 64}), 64, 3), {1, length, 64});
  const auto heads = [&](const Axes& order) {
    return permute(reshape(matmul(x, b.weights({64, 64}) / 8), {1, length, 2, 32}), order);
  };
  const Value weights = softmax(matmul(heads({0, 2, 1, 3}), heads({0, 2, 3, 1})) / 6, 3);
  const Value mixed = reshape(permute(matmul(weights, heads({0, 2, 1, 3})), {0, 2, 1, 3}), {1, length, 64});
  b.out(matmul(mean(matmul(mixed, b.weights({64, 64}) / 8) + tokens, {1}), b.weights({64, 8})));
  return b.graph;
}

Graph named(std::string_view name) { return std::ranges::find(all(), name, &Sample::name)->make(); }

}  // namespace anybatch::samples
