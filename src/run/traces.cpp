#include "run/traces.hpp"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"
#include "plan/free_sizes.hpp"
#include "plan/target.hpp"

namespace anybatch::engine {
namespace {

constexpr std::size_t most_traces_kept = 64;

/// The model's name for a size, or one made from its place.
std::string name_of_size(const onnx::Declaration& input, std::size_t axis) {
  const bool is_named = input.dims && axis < input.dims->size() && !(*input.dims)[axis].symbol.empty();
  return is_named ? (*input.dims)[axis].symbol : fmt::format("{}[{}]", input.name, axis);
}

/// Calls `visit(input, axis)` for each size that becomes a symbol.
void for_each_symbol(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                     const std::function<void(std::size_t, std::size_t)>& visit) {
  for (std::size_t i = 0; i < signature.size(); ++i) {
    const std::optional<std::vector<onnx::Dim>>& dims = model.inputs()[i].dims;
    const Sizes& shape = signature[i].type.shape;
    for (std::size_t axis = 0; axis < shape.size() && !signature[i].value; ++axis) {
      const bool is_declared = dims && axis < dims->size() && (*dims)[axis].size;
      if (!is_declared && shape[axis].number() > 1) visit(i, axis);
    }
  }
}

/// Such as "one plan serves every 'length'".
std::string describe_sizes(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                           const onnx::Stage& stage) {
  std::set<std::string> free;
  std::map<std::string, std::set<std::string>> pinned_by_cause;
  for_each_symbol(model, signature, [&](std::size_t i, std::size_t axis) {
    const auto node = stage.pinned_by.find({i, axis});
    const std::string cause = node != stage.pinned_by.end() ? fmt::format("node '{}'", node->second) : "a kernel";
    (stage.graph.inputs[i].shape()[axis].is_free() ? free : pinned_by_cause[cause])
        .insert(name_of_size(model.inputs()[i], axis));
  });
  std::vector<std::string> parts;
  if (!free.empty()) parts.push_back("one plan serves every " + quoted_list(free));
  for (const auto& [cause, names] : pinned_by_cause) {
    parts.push_back(fmt::format("each {} has its own plan, since {} needs a number", quoted_list(names), cause));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

std::string key_of(std::span<const onnx::StageInput> signature, onnx::Counting counting) {
  std::string key = counting == onnx::Counting::on_host ? "" : "#";
  for (const onnx::StageInput& input : signature) {
    key += to_string(input.type) + (input.shared ? "s" : "") + (input.value ? "=" : ";");
    if (input.value)
      key.append(reinterpret_cast<const char*>(input.value->bytes().data()), input.value->bytes().size());
  }
  return key;
}

std::vector<onnx::StageInput> with_symbols(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                                           SizeTrace& trace) {
  std::vector<onnx::StageInput> inputs(signature.begin(), signature.end());
  for_each_symbol(model, signature, [&](std::size_t i, std::size_t axis) {
    Size& size = inputs[i].type.shape[axis];
    size = trace.add_symbol(name_of_size(model.inputs()[i], axis), size);
  });
  return inputs;
}

Traceable traceable(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                    std::span<const std::string> taps, onnx::Counting counting) {
  std::vector<onnx::StageInput> pattern(signature.begin(), signature.end());
  Shape symbols;
  for_each_symbol(model, signature, [&](std::size_t i, std::size_t axis) {
    symbols.push_back(std::exchange(pattern[i].type.shape[axis], -1));
  });
  const auto lower = [&model, signature, taps, counting](SizeTrace* trace) {
    return trace != nullptr ? onnx::lower(model, with_symbols(model, signature, *trace), taps, counting)
                            : onnx::lower(model, signature, taps);  // Any form defers the same nodes at first.
  };
  return {key_of(pattern, counting), std::move(symbols), lower,
          [&model, signature](const onnx::Stage& stage) { return describe_sizes(model, signature, stage); }};
}

Traceable traceable(const onnx::HostStep& step) {
  return {step.pattern, step.counts, [&step](SizeTrace* trace) { return onnx::lower(step, trace); }};
}

bool TraceCache::has_family(const Traceable& stage) const {
  const std::optional<Found> found = find(stage);
  return found && found->traced->family;
}

TraceCache::Found TraceCache::get(const Traceable& stage, const Listener& listener) const {
  if (stage.symbols.empty()) return {};
  if (std::optional<Found> found = find(stage)) return std::move(*found);

  const std::scoped_lock one_at_a_time(tracing_);
  if (std::optional<Found> found = find(stage)) return std::move(*found);
  const auto traced = std::make_shared<TracedStage>();
  std::optional<Plan> plan;
  // A plan for these very sizes is always right, and its errors are the ones to show. Running out of memory is the
  // exception: it would let chance decide which plan a sample gets, and so its bits.
  try {
    plan = plan_for(stage, *traced);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error != nullptr && error->kind() == ErrorKind::out_of_memory) throw;
    traced->sizes = fmt::format("each size has its own plan: {}", error != nullptr ? error->message() : failure.what());
    return {traced};
  }
  if (plan) {
    traced->family = backend_.compile_family(*plan, traced->trace, listener);
    ++families_;
  }
  const std::scoped_lock lock(mutex_);
  traces_.emplace_front(stage.pattern, traced);
  if (traces_.size() > most_traces_kept) traces_.pop_back();
  return {traced, traced->trace.at(stage.symbols).value_or(SizeValues())};
}

std::optional<TraceCache::Found> TraceCache::find(const Traceable& stage) const {
  const std::scoped_lock lock(mutex_);
  for (auto entry = traces_.begin(); entry != traces_.end(); ++entry) {
    std::optional<SizeValues> sizes =
        entry->first == stage.pattern ? entry->second->trace.at(stage.symbols) : std::nullopt;
    if (!sizes) continue;
    traces_.splice(traces_.begin(), traces_, entry);
    return Found{entry->second, std::move(*sizes)};
  }
  return std::nullopt;
}

std::optional<Plan> TraceCache::plan_for(const Traceable& source, TracedStage& traced) const {
  onnx::Stage stage = source.lower(&traced.trace);
  traced.sizes = source.describe(stage);
  // A plan for one size can fold all that follows from that size.
  if (std::ranges::none_of(stage.graph.inputs, [](const Value& input) { return is_free(input.shape()); }))
    return std::nullopt;
  if (!stage.must_keep_sizes_free && stage.deferred_count > 0 &&
      stage.deferred_count > source.lower(nullptr).deferred_count) {
    traced.sizes = fmt::format("each size has its own plan, since node '{}' needs a value", stage.first_deferred);
    return std::nullopt;
  }

  StagePlan planned = planner_(stage.graph, backend_.target());
  traced.sizes = source.describe(stage);
  for (const Value& input : stage.graph.inputs) traced.inputs.push_back(input.type());
  for (const Value& output : stage.graph.outputs) traced.outputs.push_back(output.type());
  stage.graph = {};
  traced.stage = std::move(stage);
  traced.watched = std::move(planned.watched);
  traced.weight_bytes = weight_bytes(planned.plan);
  return std::move(planned.plan);
}

}  // namespace anybatch::engine
