#include "cpu/routines/epilogue.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace anybatch::cpu {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// Matches an epilogue against CommonEpilogue, peeling off steps from its result back to its accumulator.
class CommonFormReader {
 public:
  CommonFormReader(const Plan& plan, const LoopNest& nest)
      : plan_(plan), nest_(nest), rest_(&nest.steps.back()), padded_columns_(nest.loops.back() + strip::unit) {}

  std::optional<CommonEpilogue> read() && {
    const DType result = rest_->dtype;
    // Adding -0 is the one addition that changes nothing.
    form_.bias.assign(padded_columns_, -0.F);
    form_.scale.assign(padded_columns_, 1.F);
    form_.settings.lowest = -infinity;
    form_.settings.highest = infinity;
    if (is_byte(result)) take_saturation();
    if (rest_->dtype != DType::f32 || !is_dense(nest_.store.at)) return std::nullopt;
    while (take_limit()) {
    }
    take_residual();
    if (!take_swish() && !take_hard_swish() && !take_leaky()) take_gelu();
    take_scale_and_bias();
    if (is(*rest_, ScalarOp::cast)) rest_ = &operand(*rest_, 0);
    if (rest_->dtype == DType::i32) take_own(ScalarOp::add, form_.own_offset, false);
    if (!std::holds_alternative<step::Accumulator>(rest_->action)) return std::nullopt;
    // In a float product of one row, any factor looks like a scale, and would be rounded otherwise than in two rows.
    if (form_.own_scale && rest_->dtype != DType::i32) return std::nullopt;
    form_.kernel = finish_kernel(rest_->dtype, form_.residual_type, result);
    form_.is_short = rest_->dtype == DType::f32 && result == DType::f32 &&
                     form_.settings.activation == Activation::none &&
                     form_.residual_type.value_or(DType::f32) == DType::f32;
    return std::move(form_);
  }

 private:
  /// If the unmatched step is a binary `op` and `take` accepts one operand, matching goes on with the other.
  template <class Take>
  bool take_operand(ScalarOp op, Take take) {
    for (int i = 1; i >= 0 && is(*rest_, op); --i) {
      if (!take(operand(*rest_, i))) continue;
      rest_ = &operand(*rest_, 1 - i);
      return true;
    }
    return false;
  }

  void take_saturation() {
    if (!is(*rest_, ScalarOp::saturate)) return;
    FinishTile& settings = form_.settings;
    const int lowest = rest_->dtype == DType::u8 ? 0 : -128;
    rest_ = &operand(*rest_, 0);
    if (is(*rest_, ScalarOp::add) && is(operand(*rest_, 0), ScalarOp::round)) {
      const float zero_point = number(operand(*rest_, 1)).value_or(infinity);
      if (std::abs(zero_point) < 256 && zero_point == std::round(zero_point)) {
        settings.zero_point = static_cast<int>(zero_point);
        rest_ = &operand(operand(*rest_, 0), 0);
      }
    }
    settings.lowest = static_cast<float>(lowest - settings.zero_point);
    settings.highest = settings.lowest + 255;
  }

  bool take_swish() {
    const Step& product = *rest_;
    const bool found = take_operand(ScalarOp::mul, [&](const Step& gate) {
      return is(gate, ScalarOp::sigmoid) && std::ranges::count(product.operands, gate.operands[0]) == 1;
    });
    if (found) form_.settings.activation = Activation::swish;
    return found;
  }

  /// Exporters write it in several ways, such as x * clamp(x / 6 + 0.5, 0, 1) and x * clamp(x + 3, 0, 6) / 6.
  bool take_hard_swish() {
    const auto [product, factor] = as_scaled(*rest_);
    for (int i = 0; i < 2 && is(*product, ScalarOp::mul); ++i) {
      const Step& x = operand(*product, i);
      const std::optional<Ramp> ramp = ramp_of(operand(*product, 1 - i), x);
      if (!ramp || !std::isfinite(ramp->highest - ramp->lowest)) continue;
      form_.settings.activation = Activation::hard_swish;
      form_.settings.ramp = scaled(*ramp, factor);
      rest_ = &x;
      return true;
    }
    return false;
  }

  /// A step as another times a positive factor, which is 1 if it has none.
  std::pair<const Step*, float> as_scaled(const Step& step) const {
    const bool divides = is(step, ScalarOp::div);
    for (int i = 1; i >= (divides ? 1 : 0) && (divides || is(step, ScalarOp::mul)); --i) {
      const float factor = number(operand(step, i)).value_or(0);
      if (factor > 1e-3F && factor < 1e3F) return {&operand(step, 1 - i), divides ? 1 / factor : factor};
    }
    return {&step, 1};
  }

  static Ramp scaled(const Ramp& ramp, float by) {
    return {ramp.slope * by, ramp.offset * by, ramp.lowest * by, ramp.highest * by};
  }

  /// The step as a function of `x`, if it only scales, shifts and limits that by numbers.
  std::optional<Ramp> ramp_of(const Step& step, const Step& x) const {
    if (&step == &x) return Ramp{1, 0, -infinity, infinity};
    if (const auto [inner, factor] = as_scaled(step); inner != &step) {
      const std::optional<Ramp> ramp = ramp_of(*inner, x);
      return ramp ? std::optional(scaled(*ramp, factor)) : ramp;
    }
    const bool shifts = is(step, ScalarOp::add);
    for (int i = 0; i < 2 && (shifts || is(step, ScalarOp::max) || is(step, ScalarOp::min)); ++i) {
      const float by = number(operand(step, i)).value_or(infinity);
      std::optional<Ramp> ramp = std::isfinite(by) ? ramp_of(operand(step, 1 - i), x) : std::nullopt;
      if (!ramp) continue;
      if (shifts) return Ramp{ramp->slope, ramp->offset + by, ramp->lowest + by, ramp->highest + by};
      for (float* limit : {&ramp->lowest, &ramp->highest})
        *limit = is(step, ScalarOp::max) ? std::max(*limit, by) : std::min(*limit, by);
      return ramp;
    }
    return std::nullopt;
  }

  /// select(x < 0, x * slope, x), with one slope or one for each column.
  bool take_leaky() {
    if (!is(*rest_, ScalarOp::select)) return false;
    const Step& test = operand(*rest_, 0);
    const Step& below = operand(*rest_, 1);
    const int x = rest_->operands[2];
    if (!is(test, ScalarOp::less) || test.operands[0] != x || number(operand(test, 1)) != 0.F) return false;
    if (!is(below, ScalarOp::mul) || below.operands[0] != x) return false;
    form_.leak = per_column(operand(below, 1));
    if (form_.leak.empty()) return false;
    form_.settings.activation = Activation::leaky;
    rest_ = &nest_.steps[x];
    return true;
  }

  void take_gelu() {
    if (!is(*rest_, ScalarOp::gelu) && !is(*rest_, ScalarOp::gelu_tanh)) return;
    form_.settings.activation = is(*rest_, ScalarOp::gelu) ? Activation::gelu : Activation::gelu_tanh;
    rest_ = &operand(*rest_, 0);
  }

  bool take_limit() {
    const auto narrows = [&](float& side) {
      return [&](const Step& step) {
        const std::optional<float> limit = number(step);
        if (!limit || std::isnan(*limit)) return false;
        side = std::clamp(*limit, form_.settings.lowest, form_.settings.highest);
        return true;
      };
    };
    return take_operand(ScalarOp::max, narrows(form_.settings.lowest)) ||
           take_operand(ScalarOp::min, narrows(form_.settings.highest));
  }

  void take_residual() {
    const auto take = [&](const Step& step) {
      const Step& stored = is(step, ScalarOp::cast) ? operand(step, 0) : step;
      const auto* load = std::get_if<step::Load>(&stored.action);
      if (!is_plain(stored) || !is_dense(load->from.at) || !per_column(step).empty()) return false;
      if (stored.dtype != DType::f32 && !is_byte(stored.dtype)) return false;
      form_.residual = load->from;
      form_.residual_type = stored.dtype;
      return true;
    };
    if (take_operand(ScalarOp::add, take) || !is(*rest_, ScalarOp::fma)) return;
    if (const std::optional<float> scale = number(operand(*rest_, 1)); scale && take(operand(*rest_, 0))) {
      form_.settings.residual_scale = *scale;
      rest_ = &operand(*rest_, 2);
    }
  }

  void take_scale_and_bias() {
    const auto into = [&](std::vector<float>& numbers) {
      return [&](const Step& step) {
        std::vector<float> found = per_column(step);
        if (found.empty()) return false;
        numbers = std::move(found);
        return true;
      };
    };
    const bool has_bias = take_operand(ScalarOp::add, into(form_.bias));
    if (take_own(ScalarOp::mul, form_.own_scale, true)) return;
    if (has_bias || take_operand(ScalarOp::mul, into(form_.scale))) return;
    if (is(*rest_, ScalarOp::fma) && into(form_.scale)(operand(*rest_, 1)) && into(form_.bias)(operand(*rest_, 2))) {
      rest_ = &operand(*rest_, 0);
    }
  }

  /// Takes an operand that an earlier kernel has written for each column, or for all. Only scratch memory is sure to
  /// be readable past its end.
  bool take_own(ScalarOp op, std::optional<Access>& taken, bool may_be_one) {
    return take_operand(op, [&](const Step& step) {
      if (!is_plain(step)) return false;
      const Access& from = std::get<step::Load>(step.action).from;
      const bool has_shape = is_dense(from.at) || (may_be_one && from.at.strides.back() == 0);
      if (plan_.buffers[from.buffer].role != Buffer::Role::scratch || !has_shape || varies_by_row(from.at))
        return false;
      taken = from;
      return true;
    });
  }

  bool varies_by_row(const Affine& at) const {
    for (std::size_t loop = 0; loop + 1 < nest_.loops.size(); ++loop) {
      if (at.strides[loop] != 0 && nest_.loops[loop] > 1) return true;
    }
    return false;
  }

  /// The step's value for each column, if it is a finite constant that depends on the column alone. Else empty.
  std::vector<float> per_column(const Step& step) const {
    std::vector<float> numbers;
    if (const std::optional<float> value = number(step)) {
      numbers.assign(padded_columns_, *value);
    } else if (is_plain(step) && step.dtype == DType::f32) {
      const auto& [buffer, at] = std::get<step::Load>(step.action).from;
      if (plan_.buffers[buffer].role != Buffer::Role::constant || varies_by_row(at)) return {};
      const std::span<const float> values = plan_.buffers[buffer].constant.values<float>();
      numbers.resize(padded_columns_);
      for (int64_t c = 0; c < nest_.loops.back(); ++c) numbers[c] = values[at.offset + c * at.strides.back()];
    }
    if (!std::ranges::all_of(numbers, [](float x) { return std::isfinite(x); })) numbers.clear();
    return numbers;
  }

  static std::optional<float> number(const Step& step) {
    const auto* literal = std::get_if<Literal>(&step.action);
    return literal != nullptr ? std::optional(static_cast<float>(literal->real)) : std::nullopt;
  }

  static bool is_plain(const Step& step) {
    const auto* load = std::get_if<step::Load>(&step.action);
    return load != nullptr && load->guards.empty() && step.operands.empty();
  }

  static bool is(const Step& step, ScalarOp op) {
    const auto* found = std::get_if<ScalarOp>(&step.action);
    return found != nullptr && *found == op;
  }

  bool is_dense(const Affine& at) const { return at.strides.back() == 1 || nest_.loops.back() == 1; }
  const Step& operand(const Step& step, int i) const { return nest_.steps[step.operands[i]]; }

  const Plan& plan_;
  const LoopNest& nest_;
  const Step* rest_;
  int64_t padded_columns_;
  CommonEpilogue form_;
};

int64_t position(const Affine& at, std::span<const int64_t> corner) {
  int64_t sum = at.offset.number();
  for (std::size_t loop = 0; loop < corner.size(); ++loop) sum += corner[loop] * at.strides[loop].number();
  return sum;
}

int64_t row_pitch(const Affine& at) { return at.strides[at.strides.size() - 2].number(); }

Rows rows_of(const SampleRange& range, const Access& access, int64_t element_size, int64_t pixel, int64_t channel) {
  return {range.read(access.buffer) + position(access.at, std::array{pixel, channel}) * element_size,
          row_pitch(access.at) * element_size};
}

}  // namespace

Epilogue::Epilogue(const Plan& plan, const LoopNest& nest)
    : common_(CommonFormReader(plan, nest).read()),
      general_(nest),
      store_(nest.store),
      result_size_(static_cast<int64_t>(size_of(nest.steps.back().dtype))) {
  if (common_ && common_->residual_type) residual_size_ = static_cast<int64_t>(size_of(*common_->residual_type));
  const auto note = [&](const Access& access) {
    const bool runs_on = access.at.strides[0] * nest.loops[0] == plan.buffers[access.buffer].sample_stride();
    if (!runs_on) pixels_per_sample_ = nest.loops[0];
  };
  note(nest.store);
  if (common_ && (common_->own_scale || common_->own_offset)) pixels_per_sample_ = nest.loops[0];
  for (const Step& step : nest.steps) {
    if (const auto* load = std::get_if<step::Load>(&step.action)) note(load->from);
  }
}

void Epilogue::run(const NestMemory& memory, std::span<const int64_t> corner, const SumTile& tile) const {
  if (!common_) return general_.run(memory, corner, tile);
  const CommonEpilogue& form = *common_;
  FinishTile finish = form.settings;
  finish.sums = tile.sums;
  finish.sums_pitch = tile.pitch;
  finish.rows = tile.rows;
  finish.columns = tile.columns;
  finish.scale = &form.scale[corner.back()];
  finish.bias = &form.bias[corner.back()];
  if (!form.leak.empty()) finish.leak = &form.leak[corner.back()];
  const auto own = [&](const Access& access, int64_t element_size = word_bytes) {
    return memory.buffers[access.buffer].of(memory.sample) + position(access.at, corner) * element_size;
  };
  if (form.own_scale) {
    finish.scale = reinterpret_cast<const float*>(own(*form.own_scale));
    finish.has_one_scale = form.own_scale->at.strides.back() == 0;
  }
  if (form.own_offset) finish.offset = reinterpret_cast<const std::int32_t*>(own(*form.own_offset));
  finish.result = memory.result + position(store_.at, corner) * result_size_;
  finish.result_pitch = row_pitch(store_.at);
  if (form.residual_type) {
    finish.residual = own(form.residual, residual_size_);
    finish.residual_pitch = row_pitch(form.residual.at);
  }
  form.kernel(finish);
}

void Epilogue::run(const SampleRange& range, int64_t pixel, int64_t channel, SumTile tile) const {
  if (pixels_per_sample_ == 0) return run(range.memory(store_.buffer, 0), std::array{pixel, channel}, tile);
  for (const int64_t end = pixel + tile.rows; pixel < end; pixel += tile.rows) {
    const int64_t within = pixel % pixels_per_sample_;
    tile.rows = std::min(end - pixel, pixels_per_sample_ - within);
    run(range.memory(store_.buffer, pixel / pixels_per_sample_), std::array{within, channel}, tile);
    tile.sums = static_cast<const std::byte*>(tile.sums) + tile.rows * tile.pitch * word_bytes;
  }
}

Rows Epilogue::result_rows(const SampleRange& range, int64_t pixel, int64_t channel) const {
  return rows_of(range, store_, result_size_, pixel, channel);
}

std::optional<ShortFinish> Epilogue::as_short(const SampleRange& range, int64_t pixel, int64_t channel) const {
  if (!is_short()) return std::nullopt;
  const FinishTile& settings = common_->settings;
  const Rows residual = residual_size_ > 0 ? rows_of(range, common_->residual, residual_size_, pixel, channel) : Rows{};
  return ShortFinish{&common_->scale[channel],
                     &common_->bias[channel],
                     settings.residual_scale,
                     settings.lowest,
                     settings.highest,
                     residual,
                     result_rows(range, pixel, channel)};
}

}  // namespace anybatch::cpu
