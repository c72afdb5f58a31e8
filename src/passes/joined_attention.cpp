// Apart, the three kernels store all the scores twice. Joined, they give the same bits, so this may depend on the
// sizes.
#include <algorithm>
#include <set>

#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// Whether it runs through a whole buffer in row-major order.
bool is_whole(const Access& access, const Sizes& loops, const Plan& plan) {
  const Sizes dense = dense_strides(loops);
  for (std::size_t loop = 0; loop < loops.size(); ++loop) {
    if (!identical(loops[loop], 1) && !identical(access.at.strides[loop], dense[loop])) return false;
  }
  return identical(access.at.offset, 0) && identical(plan.buffers[access.buffer].elements, element_count(loops));
}

/// The buffer that a kernel copies with zeros in place of NaN, if that is all it does.
std::optional<int> source_of_zeros_for_nan(const Kernel& kernel, const Plan& plan) {
  const auto* nest = std::get_if<LoopNest>(&kernel.work);
  const auto* load = nest != nullptr ? std::get_if<step::Load>(&nest->steps.front().action) : nullptr;
  if (load == nullptr || !is_whole(load->from, nest->loops, plan) || !is_whole(nest->store, nest->loops, plan))
    return std::nullopt;
  const std::vector<Step> steps{{step::Load{load->from}},
                                {ScalarOp::equal, DType::boolean, {0, 0}},
                                {ScalarOp::bit_not, DType::boolean, {1}},
                                {literal(DType::f32, 0)},
                                {ScalarOp::select, DType::f32, {2, 3, 0}}};
  return nest->steps == steps ? std::optional(load->from.buffer) : std::nullopt;
}

class Joiner {
 public:
  explicit Joiner(Plan plan) : plan_(std::move(plan)), readers_(count_readers(plan_)), writers_(plan_.buffers.size()) {
    for (std::size_t i = 0; i < plan_.kernels.size(); ++i) writers_[buffer_written(plan_.kernels[i])].push_back(i);
  }

  Plan joined() && {
    for (Kernel& kernel : plan_.kernels) join(kernel);
    std::size_t number = 0;
    for (Kernel& kernel : std::exchange(plan_.kernels, {})) {
      if (!absorbed_.contains(number++)) plan_.kernels.push_back(std::move(kernel));
    }
    return std::move(plan_);
  }

 private:
  /// The one kernel that writes a buffer, if only one reads it and nothing checks it.
  const Kernel* private_writer(int buffer) const {
    if (plan_.buffers[buffer].role != Buffer::Role::scratch || readers_[buffer] != 1 || writers_[buffer].size() != 1)
      return nullptr;
    const Kernel& kernel = plan_.kernels[writers_[buffer].front()];
    const LoopNest* nest = nest_of(kernel);
    return kernel.checks_indices_of.empty() && (nest == nullptr || !nest->overflow_check) ? &kernel : nullptr;
  }

  void join(Kernel& kernel) {
    const auto* mix = std::get_if<kernel::MatMul>(&kernel.work);
    if (mix == nullptr || std::ranges::count(buffers_besides_a(*mix), mix->a.buffer) > 0) return;
    std::vector chain{private_writer(mix->a.buffer)};
    const std::optional<int> with_nan = chain[0] != nullptr ? source_of_zeros_for_nan(*chain[0], plan_) : std::nullopt;
    if (with_nan) chain.push_back(private_writer(*with_nan));

    const auto* softmax = chain.back() != nullptr ? std::get_if<kernel::Ordered>(&chain.back()->work) : nullptr;
    const auto* norm = softmax != nullptr ? std::get_if<op::Normalize>(&softmax->op) : nullptr;
    if (norm == nullptr || norm->kind != op::Normalize::Kind::softmax) return;
    const Kernel* first = chain.emplace_back(private_writer(softmax->operands[0]));
    const auto* scores = first != nullptr ? std::get_if<kernel::MatMul>(&first->work) : nullptr;
    if (scores == nullptr || scores->arithmetic != mix->arithmetic) return;

    Sizes loops = mix->epilogue.loops;
    loops.back() = mix->depth;
    if (!identical(loops, scores->epilogue.loops) || !identical(softmax->operand_types[0].shape[1], mix->depth) ||
        !is_whole(scores->epilogue.store, loops, plan_) || !is_whole(mix->a, loops, plan_))
      return;

    for (const Kernel* each : chain) {
      absorbed_.insert(each - plan_.kernels.data());
      for (const std::string& origin : each->origins) {
        if (std::ranges::count(kernel.origins, origin) == 0) kernel.origins.push_back(origin);
      }
    }
    kernel.work =
        kernel::Attention{*scores, *mix, with_nan.has_value(), first->origins.empty() ? "" : first->origins[0]};
  }

  static std::vector<int> buffers_besides_a(kernel::MatMul matmul) {
    matmul.a = matmul.b;
    return buffers_read({std::move(matmul)});
  }

  Plan plan_;
  std::vector<int> readers_;
  std::vector<std::vector<std::size_t>> writers_;
  std::set<std::size_t> absorbed_;
};

}  // namespace

Plan with_attention_joined(Plan plan) { return Joiner(std::move(plan)).joined(); }

}  // namespace anybatch
