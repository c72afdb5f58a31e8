// A recurrent layer. A task takes one direction of some sequences through all the steps, so no step waits for another
// thread.
#include "cpu/routines/recurrence.hpp"

#include "interpreter/recurrence.hpp"

namespace anybatch::cpu {
namespace {

class RecurrenceRoutine final : public Routine {
 public:
  RecurrenceRoutine(const Plan& plan, const kernel::Ordered& work, LayerWeights& store)
      : work_(work), layer_(std::get<op::Recurrence>(work.op), work.operand_types[0].shape) {
    const Tensor& weights = plan.buffers[work.operands[1]].constant;
    weights_ = store.packed(weights, fmt::format("recurrence {} {}", layer_.hidden, layer_.op.gates()), [&] {
      Memory packed(layer_.packed_size() * static_cast<int64_t>(sizeof(float)));
      layer_.pack(weights.values<float>().data(), reinterpret_cast<float*>(packed.data()));
      return packed;
    });
  }

  void run(const SampleRange& range) const override {
    const int64_t shares = std::min(range.samples * layer_.n, ceil_div(range.threads, layer_.directions));
    range.run_product_tasks(layer_.directions * shares, [&](int64_t task) {
      const int64_t direction = task / shares;
      std::vector<Sequence> sequences;
      std::vector<const std::byte*> operands(work_.operands.size());
      for (int64_t sample = 0; sample < range.samples; ++sample) {
        std::ranges::transform(work_.operands, operands.begin(), [&](int each) { return range.read(each, sample); });
        layer_.add_sequences(operands, range.write(work_.result, sample), direction, sequences);
      }
      const Share share(std::ssize(sequences), shares, task % shares);
      layer_.run(reinterpret_cast<const float*>(weights_->data()), direction,
                 std::span(sequences).subspan(share.first, share.size()));
    });
  }

  std::string name() const override { return "recurrence"; }
  const Memory* weights() const override { return weights_.get(); }

 private:
  kernel::Ordered work_;
  RecurrentLayer layer_;
  std::shared_ptr<const Memory> weights_;
};

}  // namespace

std::unique_ptr<Routine> make_recurrence(const Plan& plan, const kernel::Ordered& work, LayerWeights& store) {
  return std::make_unique<RecurrenceRoutine>(plan, work, store);
}

}  // namespace anybatch::cpu
