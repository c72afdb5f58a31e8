#include "batching/judge/input_axes.hpp"

#include <algorithm>

#include "batching/judge/follow.hpp"
#include "batching/judge/survey.hpp"

namespace anybatch::engine {
namespace {

using Kind = BatchAxis::Kind;

/// Whether an output is declared with this input's shape, as the next value of a state is.
bool comes_back(const onnx::Model& model, const InputRule& input) {
  const auto fits = [](const onnx::Dim& dim, int64_t size) { return !dim.size || size < 0 || dim.size == size; };
  return std::ranges::any_of(model.outputs(), [&](const onnx::Declaration& output) {
    return output.dims && std::ranges::equal(*output.dims, input.shape, fits) &&
           output.dims->at(0).size == input.shape[0];
  });
}

bool leads_an_output(const onnx::Model& model, int64_t size) {
  return std::ranges::any_of(model.outputs(), [&](const onnx::Declaration& output) {
    return output.dims && !output.dims->empty() && output.dims->front().size == size;
  });
}

/// A score for how likely this input's axis is the batch. In a tie the model's first input wins.
int claim_of(const onnx::Model& model, const std::vector<InputRule>& inputs, const InputRule& input) {
  if (!input.has_rows() || input.rows() == 0) return 0;
  if (input.names_batch()) return 6;
  if (input.rows() < 0) return 5;
  // An input of shape [1] is more often a parameter than a sample.
  if (input.shape == Shape{1}) return leads_an_output(model, 1) ? 2 : 1;
  const auto is_state = [&](const InputRule& other) {
    return other.shape.size() > 2 && other.shape[0] > 1 && other.shape[1] == 1 && comes_back(model, other);
  };
  if (input.rows() == 1 && (&input == &inputs.front() || std::ranges::any_of(inputs, is_state))) return 4;
  return leads_an_output(model, input.rows()) ? 3 : 2;
}

/// Inputs of one declared shape whose batch may not be on axis 0, and where they could have it.
struct Followers {
  std::vector<std::size_t> members;
  Axes candidates;
};

class AxisFinder {
 public:
  AxisFinder(const onnx::Model& model, const Options& options, std::vector<InputRule> inputs, std::size_t leader)
      : model_(model), options_(options), inputs_(std::move(inputs)), leader_(inputs_[leader]) {}

  BatchRule find() {
    std::vector<Followers> groups;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Axes candidates = place_by_declaration(inputs_[i]);
      if (candidates.empty()) continue;
      const auto alike = std::ranges::find_if(groups, [&](const Followers& group) {
        const InputRule& first = inputs_[group.members.front()];
        return first.shape == inputs_[i].shape && group.candidates == candidates;
      });
      (alike != groups.end() ? *alike : groups.emplace_back(Followers{{}, candidates})).members.push_back(i);
    }
    for (const Followers& group : groups) place(group, {Kind::declared, group.candidates.front()});
    for (const Followers& group : groups) place(group, axis_that_meets(group));
    return rule_for(std::move(inputs_));
  }

 private:
  bool is_free() const { return leader_.rows() < 0; }
  int64_t model_batch() const { return is_free() ? 1 : leader_.rows(); }

  /// The fallback: axis 0 if its size fits the batch, and else a shared input.
  BatchAxis on_first_axis(const InputRule& input) const {
    return {input.shape[0] < 0 || input.shape[0] == model_batch() ? Kind::declared : Kind::none};
  }

  /// Settles the input's axis if the declarations do. If not, gives the axes to try.
  Axes place_by_declaration(InputRule& input) const {
    if (!input.has_rows() || !input.rank_known || options_.batch_axis.contains(input.name)) return {};
    if (input.chosen || input.names_batch()) {
      if (input.rows() >= 0 && input.rows() != model_batch()) input.batch_axis = {Kind::none};
      return {};
    }
    const std::string symbol = leader_.rank_known ? leader_.dim_names[leader_.batch_axis.axis] : "";
    const auto named = std::ranges::find(input.dim_names, symbol);
    if (!symbol.empty() && named != input.dim_names.end()) {
      input.batch_axis.axis = static_cast<int>(named - input.dim_names.begin());
      return {};
    }
    if (input.name == leader_.name || (!is_free() && (input.rows() < 0 || input.rows() == model_batch()))) return {};
    input.batch_axis = on_first_axis(input);
    Axes candidates = axis_range(0, static_cast<int>(input.shape.size()));
    std::erase_if(candidates, [&](int axis) {
      const std::string& name = input.dim_names[axis];
      return input.shape[axis] != leader_.rows() || (!name.empty() && std::ranges::count(leader_.dim_names, name) > 0);
    });
    return candidates == Axes{0} ? Axes() : candidates;
  }

  void place(const Followers& group, BatchAxis axis) {
    for (const std::size_t i : group.members) inputs_[i].batch_axis = axis;
  }

  BatchAxis axis_that_meets(const Followers& group) {
    bool was_followed = false;
    bool mixes = false;
    for (const int axis : group.candidates) {
      place(group, {Kind::declared, axis});
      const BatchRule rule = rule_for(inputs_);
      const std::vector<Signature> examples = examples_for(model_, rule, options_);
      if (examples.empty()) continue;
      const auto followed =
          follow_rows(model_, rule, examples.front(), std::max<int64_t>(model_batch(), 2), group.members);
      if (!followed) continue;
      if (followed->axes_meet) return {Kind::declared, axis};
      const auto has = [&](Rows rows) {
        return std::ranges::any_of(followed->outputs, [&](const auto& output) { return output.trace.rows == rows; });
      };
      was_followed = was_followed || !has(Rows::lost);
      mixes = mixes || has(Rows::mixed);
    }
    // Tracing found no axis, as in a model that accepts only one row. A recurrent state is then known by its shape.
    const InputRule& input = inputs_[group.members.front()];
    const int axis = group.candidates.front();
    const bool is_inner =
        std::any_of(input.shape.begin() + axis + 1, input.shape.end(), [](int64_t n) { return n != 1; });
    const bool is_state = is_free() ? is_inner && !mixes && comes_back(model_, input)
                                    : model_batch() == 1 && (comes_back(model_, input) || (is_inner && !was_followed));
    return is_state ? BatchAxis{Kind::declared, axis} : on_first_axis(input);
  }

  const onnx::Model& model_;
  const Options& options_;
  std::vector<InputRule> inputs_;
  InputRule leader_;
};

}  // namespace

std::optional<std::size_t> leading_input(const onnx::Model& model, const std::vector<InputRule>& declared) {
  const auto leader = std::ranges::max_element(declared, {}, [&](const InputRule& input) {
    const int claim = claim_of(model, declared, input);
    return std::pair(claim > 0 && input.chosen, claim);
  });
  if (leader == declared.end() || claim_of(model, declared, *leader) == 0) return std::nullopt;
  return leader - declared.begin();
}

BatchRule find_input_axes(const onnx::Model& model, const Options& options, std::vector<InputRule> declared,
                          std::size_t leader) {
  return AxisFinder(model, options, std::move(declared), leader).find();
}

}  // namespace anybatch::engine
