#pragma once

#include <fmt/core.h>

#include <map>

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// How a kernel names a type in memory, and in registers.
std::string_view stored_name(DType dtype);
std::string_view register_name(DType dtype);

/// The expressions for a nest's loop indices at some place in a kernel.
struct Counters {
  std::string sample;
  std::vector<std::string> loops;
  /// If one index runs over both the samples and the first loop, as a GEMM's M does: that index, and the loop's size.
  std::string batch_row;
  Size rows = 0;
};

/// Steps whose values the kernel already has, as expressions.
using KnownSteps = std::map<int, std::string>;

/// The steps that `result` needs, itself included and in order, without those that only known steps need.
std::vector<int> steps_needed(const LoopNest& nest, int result, const KnownSteps& known);
/// The step to pass to narrow_pack: the last, or its operand if the last is a conversion that narrow_pack does anyway.
int step_to_store(const LoopNest& nest);

/// Builds the source of one kernel, and with it the list of what each launch must put in the kernel's Frame.
/// Nothing that a user named is ever printed.
class Printer {
 public:
  explicit Printer(const Setting& setting) : setting_(&setting) {}

  const Setting& setting() const { return *setting_; }
  const Buffer& buffer(int number) const { return setting_->plan.buffers[number]; }

  template <class... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    text_ += fmt::format(format, std::forward<Arguments>(arguments)...) + "\n";
  }
  void constants(std::initializer_list<std::pair<std::string_view, int64_t>> values, std::string_view prefix = "");
  void include(std::string_view header) { line("#include \"{}\"", header); }

  /// What a launch puts in a word of the frame.
  using Word = std::function<std::uint64_t(const Arguments&)>;
  std::string word(Word word);

  /// A number that follows from the input's size: a literal if the model fixes that, else a word of the frame.
  std::string size(Size value);
  /// The M of a GEMM over the whole batch, where each sample has `rows`.
  std::string total_rows(Size rows);
  /// Peels the row within its sample off the variable `row`, which counts along that M, and leaves the sample there.
  std::string take_row(std::string_view row, Size rows);
  std::string number(const Literal& value);
  std::string pointer(int buffer);
  std::string position(const Affine& at, const std::vector<std::string>& counters);
  std::string address(const Access& access, const Counters& counters);
  /// The same with its offset in the frame, so that the layers that write the parts of one concat share their code.
  std::string result_address(Access access, const Counters& counters);
  std::string all_hold(const std::vector<Bound>& bounds, const Counters& counters);
  /// The statement that marks `sample` as failing a check. Its number is in the frame, so identical layers share code.
  std::string failure_of(int check);

  /// Prints `const T s<i> = ...;` for each step that `result` needs.
  void print_steps(const LoopNest& nest, int result, const Counters& counters, const KnownSteps& known);

  /// Allows approximate erf, sigmoid and round from here on, for a GEMM whose operands and results have 8 or 16 bits.
  void set_f16_accuracy(bool allowed) { has_f16_accuracy_ = allowed; }

  /// Makes `global` a plain cast. If it marks any pointer at all, NVRTC 12 and 13 never finish some kernels that sort.
  void use_generic_pointers() { has_generic_pointers_ = true; }

  /// The kernel as printed so far. `shape` supplies each launch's grid and tensor maps; the frame is added here.
  /// `at_worst` is how it is packed if it depends on free sizes by more than `total_rows` and `take_row`.
  Variant finish(std::string name, std::function<Launch(const Arguments&)> shape,
                 Packing at_worst = Packing::frames) const;

 private:
  std::string constant_word(std::uint64_t value);
  std::string size_word(Size value);
  std::string offset_of(const Access& access, const Counters& counters);
  std::string expression(const Step& step, const Counters& counters);

  const Setting* setting_;
  std::string text_;
  bool has_f16_accuracy_ = false;
  bool has_generic_pointers_ = false;
  std::vector<Word> words_;
  std::map<int, std::string> pointers_;
  std::vector<std::pair<Size, std::string>> free_sizes_;
  std::optional<Size> free_rows_;
  bool follows_free_sizes_ = false;  ///< Other than by `free_rows_`.
};

}  // namespace anybatch::cuda
