#include "batching/batch_rule.hpp"

#include <strings.h>

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "base/text.hpp"
#include "batching/judge/survey.hpp"

namespace anybatch::engine {
namespace {

using Kind = BatchAxis::Kind;
using Choices = std::map<std::string, BatchAxis>;

int rank_of(const TensorInfo& tensor) { return static_cast<int>(tensor.shape.size()); }

/// The signature of TensorFlow's Object Detection API defines axis 0 of its tensors as the batch, but tf2onnx gives
/// each free size a symbol of its own.
bool has_tensorflows_batch(const onnx::Declaration& tensor, const onnx::Model& model) {
  const auto gives = [&](std::string_view name) {
    return std::ranges::any_of(model.outputs(), [&](const auto& output) { return output.name.starts_with(name); });
  };
  const auto has_free_axis_0 = [](const onnx::Declaration& each) {
    return each.dims && !each.dims->empty() && !each.dims->front().size;
  };
  const std::array roles = {"image_tensor", "input_tensor", "inputs", "num_detections", "detection_", "raw_detection_"};
  const auto has_role = [&](const onnx::Declaration& each) {
    return has_free_axis_0(each) &&
           std::ranges::any_of(roles, [&](const char* role) { return each.name.starts_with(role); });
  };
  return has_role(tensor) && model.inputs().size() == 1 && has_role(model.inputs()[0]) &&
         model.inputs()[0].dims->size() == 4 && gives("num_detections") && gives("detection_boxes");
}

TensorInfo as_declared(const onnx::Declaration& declared, const onnx::Model& model) {
  TensorInfo tensor{declared.name, declared.dtype.value_or(DType::f32)};
  for (const onnx::Dim& dim : declared.dims.value_or(std::vector<onnx::Dim>())) {
    tensor.shape.push_back(dim.size.value_or(-1));
    tensor.dim_names.push_back(dim.symbol);
  }
  if (has_tensorflows_batch(declared, model)) tensor.dim_names.front() = "batch";
  return tensor;
}

template <class Test>
std::optional<int> axis_named(const TensorInfo& tensor, const Test& test) {
  const auto found = std::ranges::find_if(tensor.dim_names, test);
  if (found == tensor.dim_names.end()) return std::nullopt;
  return static_cast<int>(found - tensor.dim_names.begin());
}

bool means_batch(const std::string& name) {
  return strncasecmp(name.c_str(), "batch", 5) == 0 || strcasecmp(name.c_str(), "bs") == 0 ||
         strcasecmp(name.c_str(), "b") == 0;
}

Error bad_choice(const TensorInfo& tensor, std::string_view problem) {
  return {ErrorKind::bad_option, fmt::format("batch_axis of '{}': {}", tensor.name, problem),
          "give an axis along which the tensor has its samples, or new, or none"};
}

/// The `batch_axis` option's entry for a tensor. The default entry is ignored by tensors that lack that axis.
std::optional<BatchAxis> choice_for(const TensorInfo& tensor, bool rank_known, const Choices& choices) {
  const bool by_name = choices.contains(tensor.name);
  const auto found = choices.find(by_name ? tensor.name : "");
  if (found == choices.end()) return std::nullopt;
  const BatchAxis choice = found->second;
  if (choice.kind != Kind::declared) return BatchAxis{choice.kind};
  if (choice.axis >= 0 && (!rank_known || choice.axis < rank_of(tensor))) return choice;
  if (!by_name && choice.axis >= 0) return std::nullopt;
  throw bad_choice(tensor, fmt::format("it has {} axes, and so no axis {}", rank_of(tensor), choice.axis));
}

void check_names(const onnx::Model& model, const Choices& choices) {
  std::vector<std::string> names;
  for (const onnx::Declaration& input : model.inputs()) names.push_back(input.name);
  for (const onnx::Declaration& output : model.outputs()) names.push_back(output.name);
  for (const auto& [name, choice] : choices) {
    if (name.empty() || std::ranges::count(names, name) > 0) continue;
    throw Error(ErrorKind::bad_option, fmt::format("batch_axis names '{}', which is no input or output", name),
                "the model has " + quoted_list(names));
  }
}

InputRule read_input(const onnx::Declaration& declared, const onnx::Model& model, const Choices& choices) {
  InputRule input{as_declared(declared, model), declared.dims.has_value(), declared.decides_shape};
  if (const std::optional<BatchAxis> choice = choice_for(input, input.rank_known, choices)) {
    input.batch_axis = *choice;
    input.chosen = true;
  } else if (input.rank_known && input.shape.empty()) {
    input.batch_axis = {Kind::none};
  } else {
    input.batch_axis.axis = axis_named(input, means_batch).value_or(0);
  }
  return input;
}

/// The axis that has the name of an input's batch axis.
std::optional<int> axis_of_batch_symbol(const TensorInfo& output, const BatchRule& rule) {
  return axis_named(output, [&](const std::string& name) {
    return !name.empty() && std::ranges::any_of(rule.inputs, [&](const InputRule& input) {
      return input.has_rows() && input.rank_known && input.dim_names[input.batch_axis.axis] == name;
    });
  });
}

/// The axis whose name means batch. A name such as `b` may mean something else, so its size must fit too.
std::optional<int> axis_called_batch(const TensorInfo& output, const BatchRule& rule) {
  const std::optional<int> axis = axis_named(output, means_batch);
  return axis && (output.shape[*axis] < 0 || output.shape[*axis] == rule.model_batch) ? axis : std::nullopt;
}

/// An output that has the shape of an input whose batch is not on axis 0 is that input's next state.
std::optional<int> axis_of_state(const TensorInfo& output, const BatchRule& rule) {
  const auto may_be_equal = [](int64_t a, int64_t b) { return a == b || a < 0 || b < 0; };
  for (const InputRule& input : rule.inputs) {
    if (!input.has_rows() || input.batch_axis.axis == 0 || !input.rank_known) continue;
    if (std::ranges::equal(input.shape, output.shape, may_be_equal) && input.shape[0] == output.shape[0]) {
      return input.batch_axis.axis;
    }
  }
  return std::nullopt;
}

/// Declared shapes go stale when a model is edited, so the type that lowering found comes first.
OutputRule typed_output(const onnx::Declaration& declared, const onnx::Model& model, const Survey::Output& surveyed) {
  OutputRule output{as_declared(declared, model)};
  if (!surveyed.type) return output;
  if (surveyed.type->shape.size() != output.shape.size()) output.dim_names.assign(surveyed.type->shape.size(), "");
  output.dtype = surveyed.type->dtype;
  output.shape = surveyed.type->shape;
  return output;
}

/// The axis along which an output's samples may be joined, and the evidence for it.
struct Candidate {
  enum class Evidence : std::uint8_t { none, symbol, traced };

  int axis = 0;
  Evidence evidence = Evidence::none;
};

/// The user's choice comes first, then the axis that the rows were traced to, then the model's names and shapes.
Candidate candidate_for(const OutputRule& output, const BatchRule& rule, std::optional<BatchAxis> choice,
                        const Verdict& verdict) {
  Candidate found{axis_called_batch(output, rule).value_or(axis_of_state(output, rule).value_or(0))};
  if (const auto traced = verdict.outputs.find(output.name); traced != verdict.outputs.end()) {
    found = {traced->second, Candidate::Evidence::traced};
  } else if (const std::optional<int> axis = axis_of_batch_symbol(output, rule)) {
    found = {*axis, Candidate::Evidence::symbol};
  }
  const bool is_overruled = choice && choice->kind == Kind::declared && choice->axis != found.axis;
  return is_overruled ? Candidate{choice->axis} : found;
}

/// Whether an axis has the size of the model's batch.
enum class Match : std::uint8_t { yes, no, unknown };

Match match_of(const OutputRule& output, int axis, const Survey::Output& surveyed, bool rank_known,
               const BatchRule& rule) {
  if (axis >= rank_of(output)) return rank_known ? Match::no : Match::unknown;
  if (output.shape[axis] == rule.model_batch) return Match::yes;
  return output.shape[axis] < 0 && !surveyed.type ? Match::unknown : Match::no;
}

/// An axis that the rows were traced to is the batch, whatever size was declared or surveyed for it.
void give_batch_size(OutputRule& output, int axis, const Survey::Output& surveyed, const BatchRule& rule) {
  if (axis >= rank_of(output) || (surveyed.type && output.shape[axis] >= 0)) return;
  output.shape[axis] = surveyed.type || !rule.symbolic ? rule.model_batch : -1;
}

/// Joins the output along the candidate if it can, and else stacks it. `is_required` says that the user named the axis.
void join_or_stack(OutputRule& output, Candidate candidate, Match match, bool is_required, bool is_late,
                   const BatchRule& rule) {
  if (is_required && match == Match::no) {
    throw bad_choice(output, fmt::format("one sample gives the shape {}, whose axis {} does not have size {}",
                                         to_string(output.shape), candidate.axis, rule.model_batch));
  }
  const bool is_guess = match == Match::unknown && !is_required && candidate.evidence == Candidate::Evidence::none;
  const bool is_joined = match != Match::no && !(is_guess && is_late);
  output.batch_axis = is_joined ? BatchAxis{Kind::declared, candidate.axis} : BatchAxis{Kind::stacked};
  output.tentative = is_joined && is_guess;
}

OutputRule read_output(const onnx::Declaration& declared, const onnx::Model& model, const Survey::Output& surveyed,
                       const BatchRule& rule, const Choices& choices, const Verdict& verdict) {
  OutputRule output = typed_output(declared, model, surveyed);
  if (rule.batching == Batching::single_call) {
    output.batch_axis = {Kind::none};
    return output;
  }
  const bool rank_known = surveyed.type || declared.dims;
  const std::optional<BatchAxis> choice = choice_for(output, rank_known, choices);
  const bool by_name = choices.contains(output.name);
  if (by_name && choice && choice->kind == Kind::none) throw bad_choice(output, "an output has a row for each sample");

  const Candidate candidate = candidate_for(output, rule, choice, verdict);
  if (candidate.evidence == Candidate::Evidence::traced) give_batch_size(output, candidate.axis, surveyed, rule);
  const Match match = match_of(output, candidate.axis, surveyed, rank_known, rule);
  if (choice && choice->kind == Kind::stacked) {
    output.batch_axis = *choice;
  } else {
    join_or_stack(output, candidate, match, by_name, surveyed.late, rule);
  }

  const bool batch_is_free = output.batch_axis.kind == Kind::declared && match == Match::unknown;
  const bool has_free_size = !rank_known || std::ranges::count(output.shape, -1) > (batch_is_free ? 1 : 0);
  output.ragged = has_free_size && surveyed.late;
  output.follows_sizes = has_free_size && rule.sizes_vary();
  return output;
}

void read_outputs(BatchRule& rule, const onnx::Model& model, const Options& options, const Verdict& verdict) {
  Survey found = survey(model, rule, options);
  rule.example = std::move(found.example);
  for (std::size_t i = 0; i < model.outputs().size(); ++i) {
    const onnx::Declaration& declared = model.outputs()[i];
    if (std::ranges::count(rule.outputs, declared.name, &OutputRule::name) > 0) continue;
    rule.outputs.push_back(read_output(declared, model, found.outputs[i], rule, options.batch_axis, verdict));
  }
}

}  // namespace

bool InputRule::names_batch() const { return has_rows() && rank_known && means_batch(dim_names[batch_axis.axis]); }

bool InputRule::has_free_size() const {
  if (!rank_known) return true;
  const bool free_batch = batch_axis.kind == Kind::declared && shape[batch_axis.axis] < 0;
  return std::ranges::count(shape, -1) > (free_batch ? 1 : 0);
}

bool BatchRule::sizes_vary() const { return std::ranges::any_of(inputs, &InputRule::has_free_size); }

bool BatchRule::is_chosen() const {
  return std::ranges::any_of(inputs, [](const InputRule& input) { return input.chosen && !input.shared(); });
}

bool BatchRule::is_guessed() const {
  const auto is_unnamed = [](const InputRule& input) {
    return input.has_rows() && input.rows() < 0 && !input.names_batch();
  };
  return symbolic && !is_chosen() && std::ranges::any_of(inputs, is_unnamed);
}

bool BatchRule::depends_on_values() const {
  return is_guessed() && std::ranges::any_of(inputs, &InputRule::joins_plan_key);
}

bool BatchRule::can_share_calls() const {
  const auto has_k_rows = [](const OutputRule& output) {
    return output.batch_axis.kind == Kind::declared && !output.tentative;
  };
  return std::ranges::none_of(inputs, &InputRule::stacked) && std::ranges::all_of(outputs, has_k_rows);
}

std::size_t BatchRule::input_index(const std::string& name) const {
  if (name.empty() && inputs.size() == 1) return 0;
  const auto found = std::ranges::find(inputs, name, &InputRule::name);
  if (found != inputs.end()) return found - inputs.begin();
  throw Error(ErrorKind::bad_input,
              name.empty() ? fmt::format("the model has {} inputs, so each must be given by name", inputs.size())
                           : fmt::format("the model has no input '{}'", name),
              "its inputs are " + quoted_list(inputs, &InputRule::name));
}

CallShapes BatchRule::call_shapes(const std::map<std::string, Shape>& given) const {
  std::vector<const Shape*> by_input(inputs.size());
  for (const auto& [name, shape] : given) by_input[input_index(name)] = &shape;
  CallShapes shapes;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const InputRule& input = inputs[i];
    if (by_input[i] == nullptr && input.has_free_size()) {
      throw Error(ErrorKind::bad_option, fmt::format("shapes gives no sizes for input '{}'", input.name),
                  "each set of shapes must name all the inputs that have free sizes");
    }
    Shape shape = by_input[i] != nullptr ? *by_input[i] : input.shape;
    bool fits = !input.rank_known || shape.size() == input.shape.size();
    if (input.batch_axis.kind == Kind::declared) {
      fits = fits && input.batch_axis.axis < std::ssize(shape);
      if (fits) shape[input.batch_axis.axis] = model_batch;
    }
    for (std::size_t axis = 0; fits && axis < input.shape.size(); ++axis) {
      fits = input.shape[axis] < 0 || input.shape[axis] == shape[axis];
    }
    if (!fits) {
      throw Error(ErrorKind::bad_option, fmt::format("shapes gives {} for input '{}', but the model takes {}",
                                                     to_string(shape), input.name, expected_shape(input)));
    }
    shapes.push_back(std::move(shape));
  }
  return shapes;
}

Signature BatchRule::signature(const CallShapes& shapes) const {
  Signature told(shapes.size());
  for (std::size_t i = 0; i < shapes.size(); ++i) told[i] = stage_input(i, shapes[i]);
  return told;
}

onnx::StageInput BatchRule::stage_input(std::size_t i, const Shape& shape, const TensorView* value) const {
  const InputRule& input = inputs[i];
  onnx::StageInput told{{input.dtype, shape}, input.shared() && batching != Batching::single_call};
  if (value != nullptr && input.joins_plan_key()) told.value = Tensor::copy_of(*value);
  return told;
}

std::vector<InputRule> declared_inputs(const onnx::Model& model, const Options& options) {
  check_names(model, options.batch_axis);
  std::vector<InputRule> inputs;
  for (const onnx::Declaration& input : model.inputs()) inputs.push_back(read_input(input, model, options.batch_axis));
  return inputs;
}

BatchRule rule_for(std::vector<InputRule> inputs) {
  BatchRule rule{.inputs = std::move(inputs)};
  for (const InputRule& input : rule.inputs) {
    if (!input.has_rows()) continue;
    if (rule.model_batch == 1 && input.rows() > 1) rule.model_batch = input.rows();
    rule.symbolic = rule.symbolic || input.rows() < 0;
  }
  rule.symbolic = rule.symbolic && rule.model_batch == 1;
  for (InputRule& input : rule.inputs) {
    if (!input.has_rows() || input.rows() < 0) continue;
    if (input.rows() != rule.model_batch) {
      throw bad_choice(input, fmt::format("axis {} has size {}, but the model's batch is {}", input.batch_axis.axis,
                                          input.rows(), rule.model_batch));
    }
    input.broadcasts = input.rows() == 1 && !input.chosen && (rule.symbolic || input.batch_axis.axis > 0);
  }
  rule.batching = std::ranges::all_of(rule.inputs, &InputRule::shared) ? Batching::single_call
                  : rule.model_batch == 1                              ? Batching::alone
                                                                       : Batching::copies;
  return rule;
}

BatchRule read_batch_rule(const onnx::Model& model, const Options& options, const Verdict& verdict) {
  std::vector<InputRule> inputs = declared_inputs(model, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].batch_axis = verdict.inputs.at(i);
  BatchRule rule = rule_for(std::move(inputs));
  rule.pending = verdict.pending;
  // A verdict may come from an untrusted file, so only a mode that fits the inputs' shapes is taken from it.
  const bool refines = rule.batching == Batching::alone
                           ? verdict.batching == Batching::one_only || verdict.batching == Batching::whole
                           : rule.batching == Batching::copies && verdict.batching == Batching::groups;
  if (refines) rule.batching = verdict.batching;
  read_outputs(rule, model, options, verdict);
  if (rule.batching == Batching::groups && !rule.can_share_calls()) rule.batching = Batching::copies;
  return rule;
}

std::string expected_shape(const InputRule& input) {
  if (!input.rank_known) return "any shape";
  std::string text = input.stacked() ? "batch" : "";
  for (int axis = 0; axis < rank_of(input); ++axis) {
    if (!text.empty()) text += ", ";
    if (input.batch_axis == BatchAxis{Kind::declared, axis}) {
      text += "batch";
    } else if (input.shape[axis] >= 0) {
      text += std::to_string(input.shape[axis]);
    } else {
      text += input.dim_names[axis].empty() ? "?" : input.dim_names[axis];
    }
  }
  return "[" + text + "]";
}

std::string describe_batching(const BatchRule& rule) {
  if (rule.pending) return "judged at the first run, with its sizes";
  switch (rule.batching) {
    case Batching::alone: break;
    case Batching::one_only: return "one sample at a time, until batch_axis is given";
    case Batching::groups: return fmt::format("samples run in groups of {}", rule.model_batch);
    case Batching::copies: return fmt::format("each sample runs alone, copied to all {} rows", rule.model_batch);
    case Batching::whole: return "each declared tensor is one sample, which runs alone";
    case Batching::single_call: return "no input has a batch axis, so the model runs once";
  }
  return "each sample runs alone";
}

}  // namespace anybatch::engine
