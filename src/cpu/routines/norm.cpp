// A layer, RMS or instance norm of dense rows, with its scale and bias. It gives the bits of its loop nest, which the
// interpreter would take through some twenty steps for each row.
#include "cpu/kernels/kernels.hpp"
#include "cpu/routines/routine.hpp"

namespace anybatch::cpu {
namespace {

struct Norm {
  Access x;
  std::optional<Access> scale;
  std::optional<Access> bias;
  bool centres = false;
  float epsilon = 0;
};

/// Matches a nest of [rows, length] against the expansions of op::Normalize, from its result back. A step that is null
/// has failed to match.
class NormReader {
 public:
  explicit NormReader(const LoopNest& nest) : nest_(nest) {}

  std::optional<Norm> read() const {
    using enum ScalarOp;
    Norm norm;
    const Step* result = without_parameters(without_parameters(&nest_.steps.back(), add, norm.bias), mul, norm.scale);
    const Step* centred = operand(result, mul, 0);
    const Step* factor = operand(result, mul, 1);
    const Step* spread = operand(operand(factor, div, 1), sqrt, 0);
    const Step* square = terms_of_mean(operand(spread, add, 0));
    const std::optional<double> epsilon = number(operand(spread, add, 1));
    if (!epsilon || number(operand(factor, div, 0)) != 1 || operand(square, mul, 0) != centred ||
        operand(square, mul, 1) != centred)
      return std::nullopt;

    norm.epsilon = static_cast<float>(*epsilon);
    norm.centres = operand(centred, sub, 0) != nullptr;
    const Step* x = norm.centres ? operand(centred, sub, 0) : centred;
    const Access* from = loaded(x);
    if (from == nullptr || from->at.strides[1] != 1 || (norm.centres && terms_of_mean(operand(centred, sub, 1)) != x))
      return std::nullopt;
    norm.x = *from;
    return norm;
  }

 private:
  const Step* operand(const Step* step, ScalarOp op, int i) const {
    const auto* found = step != nullptr && step->dtype == DType::f32 ? std::get_if<ScalarOp>(&step->action) : nullptr;
    return found != nullptr && *found == op ? &nest_.steps[step->operands[i]] : nullptr;
  }

  std::optional<double> number(const Step* step) const {
    if (const Step* integer = operand(step, ScalarOp::cast, 0)) {
      const auto* free = std::get_if<step::FreeSize>(&integer->action);
      return free != nullptr ? std::optional<double>(free->size.number()) : std::nullopt;
    }
    const auto* literal = step != nullptr ? std::get_if<Literal>(&step->action) : nullptr;
    return literal != nullptr ? std::optional(literal->real) : std::nullopt;
  }

  static const Access* loaded(const Step* step) {
    const auto* load = step != nullptr && step->dtype == DType::f32 ? std::get_if<step::Load>(&step->action) : nullptr;
    return load != nullptr && load->guards.empty() && step->operands.empty() ? &load->from : nullptr;
  }

  const Step* terms_of_mean(const Step* mean) const {
    const Step* sum = operand(mean, ScalarOp::div, 0);
    const auto* reduce = sum != nullptr ? std::get_if<step::Reduce>(&sum->action) : nullptr;
    const bool is_mean = reduce != nullptr && reduce->function == ReduceOp::sum &&
                         number(operand(mean, ScalarOp::div, 1)) == static_cast<double>(nest_.loops[1].number());
    return is_mean ? &nest_.steps[sum->operands[0]] : nullptr;
  }

  /// If `step` is `op` of loaded parameters and another step, gives that one. Else it gives `step`.
  const Step* without_parameters(const Step* step, ScalarOp op, std::optional<Access>& parameters) const {
    for (const int i : {1, 0}) {
      const Access* from = loaded(operand(step, op, i));
      const Step* other = operand(step, op, 1 - i);
      if (from == nullptr || operand(other, ScalarOp::mul, 0) == nullptr) continue;
      if (from->at.strides[1] != 0 && from->at.strides[1] != 1) continue;
      parameters = *from;
      return other;
    }
    return step;
  }

  const LoopNest& nest_;
};

class NormRoutine final : public Routine {
 public:
  NormRoutine(Norm norm, const LoopNest& nest)
      : norm_(std::move(norm)), store_(nest.store), rows_(nest.loops[0]), length_(nest.loops[1]) {}

  void run(const SampleRange& range) const override {
    const int64_t total = range.samples * rows_;
    const int64_t tasks = std::min(total, range.tasks_wanted(total * length_));
    range.run_tasks(tasks, [&](int64_t task) {
      const Share share(total, tasks, task);
      for (int64_t sample = share.first / rows_; sample * rows_ < share.last; ++sample) {
        const auto [first, last] = share.within(sample, rows_);
        normalize_rows(rows_of(range, sample), first, last);
      }
    });
  }

  std::string name() const override { return "norm"; }

 private:
  NormRows rows_of(const SampleRange& range, int64_t sample) const {
    static constexpr float no_scale = 1;
    static constexpr float no_bias = -0.F;  // The one addition that changes nothing.
    const auto start = [&](const Access& access) {
      return reinterpret_cast<float*>(range.write(access.buffer, sample)) + access.at.offset.number();
    };
    const auto parameters = [&](const std::optional<Access>& given, const float& neutral) -> NormRows::Parameters {
      if (!given) return {&neutral};
      return {start(*given), given->at.strides[0], given->at.strides[1] != 0};
    };
    return {.x = start(norm_.x),
            .pitch = norm_.x.at.strides[0],
            .length = length_,
            .centres = norm_.centres,
            .epsilon = norm_.epsilon,
            .scale = parameters(norm_.scale, no_scale),
            .bias = parameters(norm_.bias, no_bias),
            .results = start(store_),
            .result_pitch = store_.at.strides[0]};
  }

  Norm norm_;
  Access store_;
  int64_t rows_;
  int64_t length_;
};

}  // namespace

std::unique_ptr<Routine> make_norm(const LoopNest& nest) {
  if (nest.inner_loops == 0) return nullptr;
  const LoopNest rows = with_fewest_loops(nest);
  if (rows.loops.size() != 2 || rows.loops[1] < strip::terms_in_a_tree || rows.store.at.strides[1] != 1) return nullptr;
  std::optional<Norm> norm = NormReader(rows).read();
  return norm ? std::make_unique<NormRoutine>(std::move(*norm), rows) : nullptr;
}

}  // namespace anybatch::cpu
