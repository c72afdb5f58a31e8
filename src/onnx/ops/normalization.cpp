#include <algorithm>
#include <array>

#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

double epsilon_of(const NodeContext& node) { return node.real("epsilon", 1e-5F); }

/// An input that has one number for each channel of x, shaped to broadcast over it.
Value per_channel(const NodeContext& node, int i, const Value& x) {
  const Value& values = node.input(i);
  const Value shaped = reshape(values, joined({values.shape(), Sizes(std::max(x.rank() - 1 - values.rank(), 0), 1)}));
  if (broadcast_shape(shaped.shape(), x.shape()) != x.shape()) {
    throw invalid("input {} has shape {}, which does not fit {}", i, to_string(values.shape()), to_string(x.shape()));
  }
  return cast(shaped, x.dtype());
}

/// Training mode takes the statistics from x itself, which is also how networks standardise their weights.
Operands lower_batch_norm(const NodeContext& node) {
  const Value& x = node.input(0);
  const bool gives_statistics =
      std::ranges::any_of(std::array{1, 2, 3, 4}, [&](int i) { return node.wants_output(i); });
  const bool trains = node.opset() >= 14 ? node.flag("training_mode") : gives_statistics && !node.flag("is_test");
  if (!trains) {
    const Value factor = per_channel(node, 1, x) / sqrt(per_channel(node, 4, x) + epsilon_of(node));
    return {x * factor + (per_channel(node, 2, x) - per_channel(node, 3, x) * factor)};
  }
  Axes axes = node.flag("spatial", true) ? axis_range(2, x.rank()) : Axes();
  axes.push_back(0);
  const Value average = mean(x, axes);
  const Value centred = x - average;
  const Value variance = mean(centred * centred, axes);
  const auto like_input = [&](const Value& statistic, int i) {
    return cast(reshape(statistic, node.input(i).shape()), node.input(i).dtype());
  };
  const auto running = [&](const Value& statistic, int i) {
    const double momentum = node.real("momentum", 0.9F);
    return node.input(i) * momentum + like_input(statistic, i) * (1 - momentum);
  };
  return {standardized(x, axes, epsilon_of(node)) * per_channel(node, 1, x) + per_channel(node, 2, x),
          running(average, 3), running(variance, 4), like_input(average, 3),
          like_input(1 / sqrt(variance + epsilon_of(node)), 4)};
}

Value lower_instance_norm(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value y = standardized(x, axis_range(2, x.rank()), epsilon_of(node));
  return y * per_channel(node, 1, x) + per_channel(node, 2, x);
}

Value lower_group_norm(const NodeContext& node) {
  const Value& x = node.input(0);
  const int64_t groups = node.count("num_groups");
  require(x.dim(1) % groups == 0, "the groups do not divide the channels");
  const Value grouped = reshape(x, {x.dim(0), groups, size_between(x, 1, x.rank()) / groups});
  const Value y = standardized(grouped, {2}, epsilon_of(node));
  // Before opset 21 there was one scale for each group.
  const Value scaled = node.opset() < 21 && node.input(1).size() == groups ? y : reshape(y, x.shape());
  return reshape(scaled * per_channel(node, 1, scaled) + per_channel(node, 2, scaled), x.shape());
}

/// x's axes from the attribute "axis" on.
Axes trailing_axes(const NodeContext& node, const Value& x, int64_t fallback) {
  return axis_range(node.axis(x.rank(), fallback), x.rank());
}

/// In the type that the statistics are taken in: the attribute stash_type, but never less than f32 or x's own.
Value stashed(const NodeContext& node, const Value& x) {
  return cast(x, std::max({x.dtype(), DType::f32, dtype_from_code(node.integer("stash_type", 1))}));
}

Operands lower_layer_norm(const NodeContext& node) {
  const Value x = stashed(node, node.input(0));
  const Axes axes = trailing_axes(node, x, -1);
  Value y = standardized(x, axes, epsilon_of(node)) * cast(node.input(1), x.dtype());
  if (node.has_input(2)) y = y + cast(node.input(2), x.dtype());
  const DType stash = dtype_from_code(node.integer("stash_type", 1));
  const Value average = mean(x, axes);
  return {cast(y, node.input(0).dtype()), cast(average, stash),
          cast(1 / deviation(x, average, axes, epsilon_of(node)), stash)};
}

Value lower_rms_norm(const NodeContext& node) {
  const Value x = stashed(node, node.input(0));
  const Value y = rms_normalized(x, trailing_axes(node, x, -1), epsilon_of(node));
  return cast(y * cast(node.input(1), x.dtype()), node.input(1).dtype());
}

Value lower_lp_norm(const NodeContext& node) {
  const Value& x = node.input(0);
  const auto p = static_cast<double>(node.count("p", 2));
  const Value norm = power(sum(power(abs(x), p), {node.axis(x.rank(), -1)}), 1 / p);
  return where(equal(norm, like(x, 0)), like(x, 0), x / norm);
}

Value lower_mean_variance_norm(const NodeContext& node) {
  const Value& x = node.input(0);
  Axes axes = checked_axes(node.integers("axes", {0, 2, 3}), x.rank());
  if (axes.empty()) axes = axis_range(0, x.rank());
  const Value average = mean(x, axes);
  return (x - average) / (deviation(x, average, axes, 0) + node.real("epsilon", 1e-9F));
}

Value lower_lrn(const NodeContext& node) {
  const Value& x = node.input(0);
  const int64_t size = node.count("size");
  const Value windows = sliding_windows(pad_axis(x * x, 1, (size - 1) / 2, size / 2), 1, {{size}});
  const Value energy = reshape(sum(windows, {x.rank()}), x.shape());
  const double alpha = node.real("alpha", 1e-4F) / static_cast<double>(size);
  return x / power(energy * alpha + node.real("bias", 1), node.real("beta", 0.75F));
}

/// Before opset 13 these work on all the trailing axes together.
Axes softmax_axes(const NodeContext& node) {
  const Value& x = node.input(0);
  return node.opset() >= 13 ? Axes{node.axis(x.rank(), -1)} : trailing_axes(node, x, 1);
}

Value lower_hardmax(const NodeContext& node) {
  const Value& x = node.input(0);
  if (x.size() == 0) return x;
  const Axes axes = softmax_axes(node);
  const Value rows = reshape(x, {size_between(x, 0, axes.front()), size_between(x, axes.front(), axes.back() + 1),
                                 size_between(x, axes.back() + 1, x.rank())});
  const Value hot = equal(position_of(ReduceOp::max, rows, 1), along(iota(rows.dim(1)), 1, 3));
  return reshape(cast(hot, x.dtype()), x.shape());
}

Value likelihood_loss(const NodeContext& node, const Value& log_probabilities) {
  const Value given = cast(node.input(1), DType::i64);
  const Value ignored = node.has("ignore_index") ? equal(given, reshape(integers({node.integer("ignore_index")}), {}))
                                                 : full(DType::boolean, given.shape(), 0);
  const int64_t classes = log_probabilities.dim(1);
  const Value labels = wrap_indices(where(ignored, like(given, 0), given), classes);
  const Value zero = like(log_probabilities, 0);
  const Value weights =
      where(ignored, zero, node.has_input(2) ? gather(reshape(node.input(2), {classes}), labels, 0) : like(zero, 1));
  Value losses = where(ignored, zero, -pick(take_along(log_probabilities, unsqueeze(labels, 1), 1), 1, 0) * weights);
  const std::string_view reduction = node.choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") return losses;
  const Axes all = axis_range(0, losses.rank());
  return reshape(reduction == "sum" ? sum(losses, all) : sum(losses, all) / sum(weights, all), {});
}

Operands lower_cross_entropy(const NodeContext& node) {
  const Value log_probabilities = log_softmax(node.input(0), {checked_axis(1, node.input(0).rank())});
  return {likelihood_loss(node, log_probabilities), log_probabilities};
}

}  // namespace

Operators normalization_operators() {
  using N = const NodeContext&;
  constexpr Trait in_f32 = Trait::in_f32;
  return {
      {"BatchNormalization", lower_batch_norm, "epsilon momentum spatial training_mode", in_f32},
      {"GroupNormalization", lower_group_norm, "epsilon num_groups stash_type", in_f32},
      {"Hardmax", lower_hardmax, "axis", Trait::chooses},
      {"InstanceNormalization", lower_instance_norm, "epsilon", in_f32},
      {"LayerNormalization", lower_layer_norm, "axis epsilon stash_type"},
      {"LogSoftmax", +[](N n) { return log_softmax(n.input(0), softmax_axes(n)); }, "axis", in_f32},
      {"LpNormalization", lower_lp_norm, "axis p", in_f32},
      {"LRN", lower_lrn, "alpha beta bias size", in_f32},
      {"MeanVarianceNormalization", lower_mean_variance_norm, "axes epsilon", in_f32},
      {"NegativeLogLikelihoodLoss", +[](N n) { return likelihood_loss(n, n.input(0)); }, "ignore_index reduction",
       in_f32},
      {"RMSNormalization", lower_rms_norm, "axis epsilon stash_type"},
      {"SimplifiedLayerNormalization", lower_rms_norm, "axis epsilon stash_type"},
      {"Softmax", +[](N n) { return softmax(n.input(0), softmax_axes(n)); }, "axis", in_f32},
      {"SoftmaxCrossEntropyLoss", lower_cross_entropy, "ignore_index reduction", in_f32},
  };
}

}  // namespace anybatch::onnx
