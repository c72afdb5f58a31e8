#include <algorithm>
#include <cmath>
#include <numbers>

#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr int64_t max_transform_length = 1 << 20;
/// A transform of a prime length is a product with a square matrix, which this bounds.
constexpr int64_t max_prime_factor = 8192;
/// From this length on, two short transforms are faster than one.
constexpr int64_t shortest_factored_length = 256;

Value cosine(const Value& x) { return map(ScalarOp::cos, {x}); }

/// a - b cos(angle) + c cos(2 angle).
Value window(const NodeContext& node, double a, double b, double c) {
  const int64_t size = node.known_integer(0);
  const auto period = static_cast<double>(node.flag("periodic", true) ? size : size - 1);
  const Value angle = cast(iota(size), DType::f64) * (turn / period);
  return cast(a - cosine(angle) * b + cosine(angle * 2) * c, dtype_from_code(node.integer("output_datatype", 1)));
}

Value lower_hamming_window(const NodeContext& node) {
  if (node.opset() < 29) return window(node, 25.0 / 46, 21.0 / 46, 0);
  return window(node, node.real("alpha", 0.54F), node.real("beta", 0.46F), 0);
}

/// For each pair of positions, the matrix that turns a complex number by their product, in steps of a turn / `length`:
/// [rows, columns, 2, 2].
Value rotations(int64_t rows, int64_t columns, int64_t length, bool inverse, double factor, DType dtype) {
  const Value angles = cast(iota(length), DType::f64) * ((inverse ? turn : -turn) / static_cast<double>(length));
  // Zeros are exact, or the phase of a real signal's last bin would be pi or -pi by chance.
  const auto scaled = [&](const Value& x) { return where(less(abs(x), like(x, 1e-12)), like(x, 0), x * factor); };
  const Value cos = scaled(cosine(angles));
  const Value sin = scaled(map(ScalarOp::sin, {angles}));
  const Value steps = modulo(along(iota(rows), 0, 2) * along(iota(columns), 1, 2), integers({length}));
  return gather(cast(stack({stack({cos, sin}, 1), stack({-sin, cos}, 1)}, 1), dtype), steps, 0);
}

/// [points, parts, bins, 2]: what each part of each point gives to the two parts of each bin.
Value fourier_matrix(int64_t points, int64_t parts, int64_t length, int64_t bins, bool inverse, DType dtype) {
  if (length > max_prime_factor)
    throw unsupported("a transform's length has the prime factor {}, which is above {}", length, max_prime_factor);
  const double factor = inverse ? 1 / static_cast<double>(length) : 1;
  return permute(slice(rotations(points, bins, length, inverse, factor, dtype), 2, 0, parts), {0, 2, 1, 3});
}

/// [signals, a, b] by [a, b, c, d] to [signals, c, d].
Value product_of_pairs(const Value& x, const Value& matrix) {
  const Size depth = size_between(matrix, 0, 2);
  const Value y = matmul(reshape(x, {x.dim(0), depth}), reshape(matrix, {depth, size_between(matrix, 2, 4)}));
  return reshape(y, {x.dim(0), matrix.dim(2), matrix.dim(3)});
}

/// The length of the first of two transforms that make this one, or 1 if it is best done whole.
int64_t first_factor(int64_t length) {
  constexpr int64_t longest_of_two_stages = 2048;
  if (length < shortest_factored_length) return 1;
  const auto below = [&](double root) {
    int64_t factor = std::lround(root);
    while (length % factor != 0) --factor;
    return factor;
  };
  const int64_t of_three = length > longest_of_two_stages ? below(std::cbrt(length)) : 1;
  return of_three > 1 ? of_three : below(std::sqrt(length));
}

/// Cooley and Tukey's FFT, from [signals, 1 or 2, length] to [signals, 2, bins]. The signal, as a matrix of `height`
/// rows, is transformed down its columns, turned, and transformed along its rows. The short transforms are matrix
/// products, and real and imaginary parts lie apart, so that all in between runs on whole vectors.
Value planar_fourier(const Value& x, int64_t bins, bool inverse) {
  const Size signals = x.dim(0);
  const int64_t parts = x.dim(1);
  const int64_t length = x.dim(2);
  const int64_t height = first_factor(length);
  if (height == 1)
    return product_of_pairs(x, permute(fourier_matrix(length, parts, length, bins, inverse, x.dtype()), {1, 0, 3, 2}));

  const int64_t width = length / height;
  const auto along_second_axis = [&](const Value& matrix, int64_t kept) {
    const Value lines = permute(matrix, {0, 3, 2, 1});
    const Value y = planar_fourier(reshape(lines, {signals * lines.dim(1), lines.dim(2), lines.dim(3)}), kept, inverse);
    return reshape(y, {signals, lines.dim(1), 2, kept});
  };
  const Value columns = along_second_axis(permute(reshape(x, {signals, parts, height, width}), {0, 2, 1, 3}), height);
  const Value turns = permute(rotations(width, height, length, inverse, 1, x.dtype()), {2, 0, 3, 1});
  const Value turned = slice(columns, 2, 0, 1) * pick(turns, 0, 0) + slice(columns, 2, 1, 1) * pick(turns, 0, 1);
  const Value rows = along_second_axis(turned, ceil_div(bins, height));
  return slice(reshape(permute(rows, {0, 2, 3, 1}), {signals, 2, rows.dim(3) * height}), 2, 0, bins);
}

/// Takes [..., points, 1 or 2] (real, or real and imaginary) to the first `bins` of a transform of `length`:
/// [..., bins, 2].
Value fourier(const Value& x, int64_t length, int64_t bins, bool inverse) {
  if (length < 1 || length > max_transform_length) {
    throw unsupported("a transform of length {} is outside the limits of 1 and {}", length, max_transform_length);
  }
  require(x.dim(-1) == 1 || x.dim(-1) == 2, "the last axis must have size 1 or 2");
  const int axis = x.rank() - 2;
  const int64_t points = std::min<int64_t>(x.dim(axis), length);
  const Value signals = reshape(slice(x, axis, 0, points), {size_between(x, 0, axis), points, x.dim(-1)});
  const Value y = first_factor(length) == 1
                      ? product_of_pairs(signals, fourier_matrix(points, x.dim(-1), length, bins, inverse, x.dtype()))
                      : transposed(planar_fourier(transposed(pad_axis(signals, 1, 0, length - points)), bins, inverse));
  return reshape(y, joined({sizes(x, 0, axis), {bins, 2}}));
}

Value lower_dft(const NodeContext& node) {
  const int rank = node.input(0).rank();
  const int axis =
      node.has_input(2) ? checked_axis(node.known_integer(2), rank) : node.axis(rank, node.opset() >= 20 ? -2 : 1);
  require(axis < rank - 1, "the last axis holds the parts of a number, not the signal");
  const Value x = move_axis(node.input(0), axis, rank - 2);
  const bool inverse = node.flag("inverse");
  const bool onesided = node.flag("onesided");
  const int64_t length = node.has_input(1) ? node.known_size(1) : inverse && onesided ? 2 * (x.dim(-2) - 1) : x.dim(-2);
  if (!inverse || !onesided)
    return move_axis(fourier(x, length, onesided ? length / 2 + 1 : length, inverse), rank - 2, axis);

  // Half a spectrum to a real signal: each bin that has a mirror image counts twice.
  std::vector<double> counts(x.dim(-2));
  for (int64_t bin = 0; bin < std::ssize(counts); ++bin)
    counts[bin] = 2 * bin > length ? 0 : bin == 0 || 2 * bin == length ? 1 : 2;
  const Value y = fourier(x * numbers(x.dtype(), counts, {x.dim(-2), 1}), length, length, true);
  return move_axis(slice(y, rank - 1, 0, 1), rank - 2, axis);
}

Value lower_stft(const NodeContext& node) {
  const Value signal = node.input(0).rank() == 2 ? unsqueeze(node.input(0), 2) : node.input_of_rank(0, 3);
  const int64_t step = node.known_integer(1);
  const int64_t length = node.has_input(3)   ? node.known_size(3)
                         : node.has_input(2) ? node.input(2).size()
                                             : signal.dim(1);
  require(step > 0 && length > 0 && length <= signal.dim(1), "the frames do not fit the signal");
  Value frames = sliding_windows(signal, 1, {{length, step}});
  if (node.has_input(2)) frames = frames * node.input(2);
  return fourier(transposed(frames), length, node.flag("onesided", true) ? length / 2 + 1 : length, false);
}

Value lower_mel_weight_matrix(const NodeContext& node) {
  const int64_t bands = node.known_integer(0);
  const int64_t length = node.known_integer(1);
  const Shape shape{length / 2 + 1, bands};
  const auto mel = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
  const double low = mel(node.known_real(3));
  const double step = (mel(node.known_real(4)) - low) / (static_cast<double>(bands) + 2);
  const auto edge = [&, rate = node.known_real(2)](int64_t i) {
    const double hertz = 700 * (std::pow(10, (low + static_cast<double>(i) * step) / 2595) - 1);
    return std::floor((static_cast<double>(length) + 1) * hertz / rate);
  };
  std::vector<double> weights(element_count(shape));
  for (int64_t band = 0; band < bands; ++band) {
    const double left = edge(band);
    const double peak = edge(band + 1);
    const double right = edge(band + 2);
    for (int64_t bin = 0; bin < shape[0]; ++bin) {
      const auto at = static_cast<double>(bin);
      const double height = at == peak ? 1 : at < peak ? (at - left) / (peak - left) : (right - at) / (right - peak);
      weights[bin * bands + band] = std::max(height, 0.0);
    }
  }
  return numbers(dtype_from_code(node.integer("output_datatype", 1)), weights, shape);
}

}  // namespace

Operators signal_operators() {
  using N = const NodeContext&;
  constexpr Trait none = Trait::none;
  return {
      {"BlackmanWindow", +[](N n) { return window(n, 0.42, 0.5, 0.08); }, "output_datatype periodic", none, {0}},
      {"DFT", lower_dft, "axis inverse onesided", Trait::in_f32, {1, 2}},
      {"HammingWindow", lower_hamming_window, "alpha beta output_datatype periodic", none, {0}},
      {"HannWindow", +[](N n) { return window(n, 0.5, 0.5, 0); }, "output_datatype periodic", none, {0}},
      {"MelWeightMatrix", lower_mel_weight_matrix, "output_datatype", none, {0, 1, 2, 3, 4}},
      {"STFT", lower_stft, "onesided", Trait::in_f32, {1, 3}},
  };
}

}  // namespace anybatch::onnx
