#include "cuda/generate/printer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.hpp"

namespace anybatch::cuda {

std::string_view stored_name(DType dtype) {
  static constexpr std::array names{"boolean", "u8",  "i8",  "u16",  "i16", "u32", "i32",
                                    "u64",     "i64", "f16", "bf16", "f32", "f64"};
  return names.at(static_cast<std::size_t>(dtype));
}

std::string_view register_name(DType dtype) { return stored_name(is_half(dtype) ? DType::f32 : dtype); }

std::vector<int> steps_needed(const LoopNest& nest, int result, const KnownSteps& known) {
  return anybatch::steps_needed(nest, result, [&](int i) { return known.contains(i); });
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
  words_.push_back(std::move(word));
  return fmt::format("f.word[{}]", words_.size() - 1);
}

std::string Printer::constant_word(std::uint64_t value) {
  return word([value](const Arguments&) { return value; });
}

std::string Printer::size_word(Size value) {
  for (const auto& [size, name] : free_sizes_) {
    if (identical(size, value)) return name;
  }
  return free_sizes_.emplace_back(value, word([value](const Arguments& at) { return at.size(value); })).second;
}

std::string Printer::size(Size value) {
  follows_free_sizes_ |= value.is_free();
  if (value.is_free()) return fmt::format("Offset({})", size_word(value));
  if (!setting_->sizes_vary || std::abs(value.number()) <= 1) return to_string(value);
  return fmt::format("Offset({})", constant_word(value.number()));
}

std::string Printer::total_rows(Size rows) {
  if (!rows.is_free()) return fmt::format("Offset{{f.batch}} * {}", size(rows));
  free_rows_ = rows;
  return fmt::format("Offset({})", word([rows](const Arguments& at) { return at.total(rows); }));
}

std::string Printer::take_row(std::string_view row, Size rows) {
  if (!rows.is_free()) return fmt::format("take_counter({}, {})", row, size(rows));
  free_rows_ = rows;
  return fmt::format("take_row(f, {}, Offset({}))", row, size_word(rows));
}

std::string Printer::pointer(int buffer) {
  follows_free_sizes_ |= this->buffer(buffer).role == Buffer::Role::table;
  const auto [entry, is_new] = pointers_.try_emplace(buffer);
  if (is_new) {
    entry->second = fmt::format("global<{}>({})", stored_name(this->buffer(buffer).dtype),
                                word([buffer](const Arguments& at) { return at.buffers[buffer]; }));
  }
  return entry->second;
}

std::string Printer::position(const Affine& at, const std::vector<std::string>& counters) {
  std::string sum = size(at.offset);
  for (std::size_t loop = 0; loop < counters.size(); ++loop) {
    if (!identical(at.strides[loop], 0)) sum += fmt::format(" + {} * {}", counters[loop], size(at.strides[loop]));
  }
  return sum;
}

std::string Printer::offset_of(const Access& access, const Counters& counters) {
  Affine at = access.at;
  std::vector<std::string> names = counters.loops;
  const Size sample_stride = buffer(access.buffer).sample_stride();
  if (identical(counters.rows, 1)) at.strides[0] = sample_stride;
  if (!identical(counters.rows, 0) && identical(at.strides[0] * counters.rows, sample_stride)) {
    names[0] = counters.batch_row;
  } else {
    names.push_back(counters.sample);
    at.strides.push_back(sample_stride);
  }
  return position(at, names);
}

std::string Printer::address(const Access& access, const Counters& counters) {
  const std::string start = pointer(access.buffer);
  return fmt::format("{} + ({})", start, offset_of(access, counters));
}

std::string Printer::result_address(Access access, const Counters& counters) {
  if (access.at.offset.is_free()) return address(access, counters);
  const DType dtype = buffer(access.buffer).dtype;
  const int64_t bytes = std::exchange(access.at.offset, 0).number() * static_cast<int64_t>(size_of(dtype));
  const std::string start =
      word([number = access.buffer, bytes](const Arguments& at) { return at.buffers[number] + bytes; });
  return fmt::format("global<{}>({}) + ({})", stored_name(dtype), start, offset_of(access, counters));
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
    if (value.dtype == DType::i64 && setting_->sizes_vary) return fmt::format("i64({})", constant_word(value.integer));
    return fmt::format("{}({:#x}ULL)", stored_name(value.dtype), static_cast<std::uint64_t>(value.integer));
  }
  if (std::abs(value.real) <= 256 && std::trunc(value.real * 4) == value.real * 4) {
    return fmt::format("{}({:.2f})", register_name(value.dtype), value.real);
  }
  if (value.dtype == DType::f64)
    return fmt::format("bit_cast<f64>({})", constant_word(std::bit_cast<std::uint64_t>(value.real)));
  return fmt::format("__uint_as_float({})",
                     constant_word(std::bit_cast<std::uint32_t>(static_cast<float>(value.real))));
}

std::string Printer::failure_of(int check) { return fmt::format("fail_check(f, sample, {});", constant_word(check)); }

std::string Printer::expression(const Step& step, const Counters& counters) {
  if (const auto* value = std::get_if<Literal>(&step.action)) return number(*value);
  if (const auto* free = std::get_if<step::FreeSize>(&step.action)) {
    follows_free_sizes_ |= free->size.is_free();
    return fmt::format("i64({})", size_word(free->size));
  }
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
  if ((op == ScalarOp::erf || op == ScalarOp::sigmoid || op == ScalarOp::round) && step.dtype == DType::f32 &&
      has_f16_accuracy_)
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

Variant Printer::finish(std::string name, std::function<Launch(const Arguments&)> shape, Packing at_worst) const {
  const Packing packing = follows_free_sizes_ ? at_worst : free_rows_ ? Packing::rows : Packing::samples;
  const std::size_t word_count = std::max<std::size_t>(words_.size(), 1);
  std::string source =
      fmt::format("{}{}using Offset = {};\nconstexpr int frame_words = {};\n#include \"scalar.cuh\"\n{}",
                  has_generic_pointers_ ? "#define GENERIC_POINTERS\n" : "",
                  packing == Packing::frames ? "#define TAKES_FRAMES\n" : "",
                  setting_->wide_offsets ? "long long" : "int", word_count, text_);
  auto launch = [words = words_, word_count, shape = std::move(shape)](const Arguments& at) {
    constexpr std::size_t head_words = sizeof(FrameHead) / sizeof(std::uint64_t);
    Launch launch = shape(at);
    launch.frame.resize(head_words + word_count);
    std::memcpy(launch.frame.data(), &at.head, sizeof(FrameHead));
    std::ranges::transform(words, launch.frame.begin() + head_words, [&](const Word& word) { return word(at); });
    return launch;
  };
  return {.name = std::move(name),
          .source = std::move(source),
          .launch = std::move(launch),
          .packing = packing,
          .rows = free_rows_.value_or(0)};
}

}  // namespace anybatch::cuda
