#include "cuda/generate/printer.hpp"

#include <bit>
#include <cmath>

#include "base/error.hpp"

namespace anybatch::cuda {

std::string_view stored_name(DType dtype) {
  static constexpr std::array names{"boolean", "u8",  "i8",  "u16",  "i16", "u32", "i32",
                                    "u64",     "i64", "f16", "bf16", "f32", "f64"};
  return names.at(static_cast<std::size_t>(dtype));
}

std::string_view register_name(DType dtype) { return stored_name(is_half(dtype) ? DType::f32 : dtype); }

std::vector<int> steps_needed(const LoopNest& nest, int result, const KnownSteps& known) {
  std::vector<bool> needed(result + 1, false);
  needed[result] = true;
  std::vector<int> steps;
  for (int i = result; i >= 0; --i) {
    if (!needed[i]) continue;
    steps.push_back(i);
    for (const int operand : nest.steps[i].operands) needed[operand] = needed[operand] || !known.contains(i);
  }
  return {steps.rbegin(), steps.rend()};
}

int step_to_store(const LoopNest& nest) {
  const Step& last = nest.steps.back();
  const auto* op = std::get_if<ScalarOp>(&last.action);
  const bool narrows = op != nullptr && (*op == ScalarOp::saturate || (*op == ScalarOp::cast && is_half(last.dtype)));
  return narrows && nest.steps[last.operands[0]].dtype == DType::f32 ? last.operands[0]
                                                                     : static_cast<int>(nest.steps.size()) - 1;
}

void Printer::constants(std::initializer_list<std::pair<std::string_view, int64_t>> values, std::string_view prefix) {
  for (const auto& [name, value] : values) line("{}constexpr int {} = {};", prefix, name, value);
}

std::string Printer::word(Word word) {
  words_.push_back(word);
  return fmt::format("f.word[{}]", words_.size() - 1);
}

std::string Printer::size(int64_t value) {
  if (!setting_->sizes_vary || std::abs(value) <= 1) return fmt::format("{}", value);
  return fmt::format("Offset({})", word({static_cast<std::uint64_t>(value), false}));
}

std::string Printer::pointer(int buffer) {
  const auto [entry, is_new] = pointers_.try_emplace(buffer);
  if (is_new) {
    entry->second = fmt::format("global<{}>({})", stored_name(this->buffer(buffer).dtype),
                                word({static_cast<std::uint64_t>(buffer), true}));
  }
  return entry->second;
}

std::string Printer::position(const Affine& at, const std::vector<std::string>& counters) {
  std::string sum = size(at.offset);
  for (std::size_t loop = 0; loop < counters.size(); ++loop) {
    if (at.strides[loop] != 0) sum += fmt::format(" + {} * {}", counters[loop], size(at.strides[loop]));
  }
  return sum;
}

std::string Printer::address(const Access& access, const Counters& counters) {
  Affine at = access.at;
  std::vector<std::string> names = counters.loops;
  const int64_t sample_stride = buffer(access.buffer).sample_stride();
  if (counters.rows == 1) at.strides[0] = sample_stride;
  if (counters.rows > 0 && at.strides[0] * counters.rows == sample_stride) {
    names[0] = counters.batch_row;
  } else {
    names.push_back(counters.sample);
    at.strides.push_back(sample_stride);
  }
  const std::string start = pointer(access.buffer);
  return fmt::format("{} + ({})", start, position(at, names));
}

std::string Printer::all_hold(const std::vector<Bound>& bounds, const Counters& counters) {
  std::string test;
  for (const Bound& bound : bounds) {
    const std::string where = position(bound.position, counters.loops);
    test += fmt::format("{}within({}, {})", test.empty() ? "" : " && ", where, size(bound.size));
  }
  return test.empty() ? "true" : test;
}

std::string Printer::number(const Literal& value) {
  // Round numbers are literals, which the compiler can fold. Others, such as a layer's scale, go in the frame, so that
  // layers can share code.
  if (!is_float(value.dtype)) {
    if (value.dtype == DType::i64 && setting_->sizes_vary)
      return fmt::format("i64({})", word({static_cast<std::uint64_t>(value.integer), false}));
    return fmt::format("{}({:#x}ULL)", stored_name(value.dtype), static_cast<std::uint64_t>(value.integer));
  }
  if (std::abs(value.real) <= 256 && std::trunc(value.real * 4) == value.real * 4) {
    return fmt::format("{}({:.2f})", register_name(value.dtype), value.real);
  }
  if (value.dtype == DType::f64)
    return fmt::format("bit_cast<f64>({})", word({std::bit_cast<std::uint64_t>(value.real), false}));
  return fmt::format("__uint_as_float({})",
                     word({std::bit_cast<std::uint32_t>(static_cast<float>(value.real)), false}));
}

std::string Printer::failure_of(int check) {
  return fmt::format("fail_check(f, sample, {});", word({static_cast<std::uint64_t>(check), false}));
}

std::string Printer::expression(const Step& step, const Counters& counters) {
  if (const auto* value = std::get_if<Literal>(&step.action)) return number(*value);
  if (const auto* inside = std::get_if<step::Inside>(&step.action)) return all_hold(inside->bounds, counters);
  if (const auto* load = std::get_if<step::Load>(&step.action)) {
    std::string from = address(load->from, counters);
    if (!step.operands.empty()) from += fmt::format(" + s{}", step.operands[0]);
    return fmt::format("widen(load_pack<1>({}, {})[0])", from, all_hold(load->guards, counters));
  }
  ensure(std::holds_alternative<ScalarOp>(step.action), "sums and reductions are known to the kernel");
  const ScalarOp op = std::get<ScalarOp>(step.action);
  std::string arguments;
  for (const int operand : step.operands) arguments += fmt::format("{}s{}", arguments.empty() ? "" : ", ", operand);
  if ((op == ScalarOp::erf || op == ScalarOp::sigmoid) && step.dtype == DType::f32 && has_f16_accuracy_)
    return fmt::format("op::rough_{}({})", name_of(op), arguments);
  if (op == ScalarOp::wrap_index) return fmt::format("indices.wrap_index({})", arguments);
  const bool converts = op == ScalarOp::cast || op == ScalarOp::saturate;
  return fmt::format("op::{}{}({})", name_of(op), converts ? fmt::format("<{}>", stored_name(step.dtype)) : "",
                     arguments);
}

void Printer::print_steps(const LoopNest& nest, int result, const Counters& counters, const KnownSteps& known) {
  for (const int i : steps_needed(nest, result, known)) {
    const Step& step = nest.steps[i];
    line("  const {} s{} = {};", register_name(step.dtype), i,
         known.contains(i) ? known.at(i) : expression(step, counters));
  }
}

Variant Printer::finish(std::string name, std::function<Launch(const Addresses&)> shape) const {
  const std::size_t word_count = std::max<std::size_t>(words_.size(), 1);
  std::string source = fmt::format("using Offset = {};\nconstexpr int frame_words = {};\n#include \"scalar.cuh\"\n{}",
                                   setting_->wide_offsets ? "long long" : "int", word_count, text_);
  auto launch = [words = words_, word_count, shape = std::move(shape)](const Addresses& at) {
    Launch launch = shape(at);
    launch.frame = {at.weights.front(), at.first_bad_index, at.failed_checks,
                    static_cast<std::uint64_t>(at.batch) << 32 | at.kernel, at.backwards ? 1U : 0U};
    const std::size_t size = launch.frame.size() + word_count;
    for (const Word& word : words) launch.frame.push_back(word.is_buffer ? at.buffers->at(word.value) : word.value);
    launch.frame.resize(size);
    return launch;
  };
  return {.name = std::move(name), .source = std::move(source), .launch = std::move(launch)};
}

}  // namespace anybatch::cuda
