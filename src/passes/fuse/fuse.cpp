// Kernels are written backwards from the outputs. Writing one can show that another value must be stored, which changes
// what its neighbours should fuse, so fusion is repeated until it reaches a fixed point.
#include <algorithm>
#include <map>
#include <ranges>

#include "graph/affine.hpp"
#include "passes/fuse/attention.hpp"
#include "passes/fuse/kernel_writer.hpp"
#include "passes/passes.hpp"
#include "passes/weights.hpp"

namespace anybatch {
namespace fusion {
namespace {

std::optional<Arithmetic> arithmetic_of(const Value& value) {
  return is_product(value) && value.dtype() == DType::f32 ? std::optional(*arithmetic_in(value.op())) : std::nullopt;
}

/// Whether it becomes a kernel::Ordered.
bool takes_whole_buffers(const Value& value) { return is_ordered(value.op()) || value.as<op::Normalize>() != nullptr; }

/// An access over the loops {rows, width}, to a buffer of `elements`, as Columns that the target takes.
std::optional<Columns> as_columns(const Access& access, const Sizes& loops, Size elements, const Target& target) {
  const Size pitch = formal_quotient(elements, loops[0]);
  const Affine& at = access.at;
  if (target.needs_fixed_columns && (pitch.is_free() || at.offset.is_free())) return std::nullopt;
  const bool fits = identical(pitch * loops[0], elements) && at.offset + loops[1] <= pitch &&
                    (loops[0] == 1 || identical(at.strides[0], pitch)) && (loops[1] == 1 || at.strides[1] == 1);
  return fits ? std::optional(Columns{access.buffer, at.offset, pitch}) : std::nullopt;
}

class Attempt {
 public:
  Attempt(const Graph& graph, const Analysis& analysis, const Target& target, Decisions& decisions)
      : graph_(graph), analysis_(analysis), target_(target), storage_(graph, analysis, decisions, plan_) {}

  /// The plan is whole only if each attention has a kernel.
  std::pair<Plan, AttentionKernels> run() && {
    for (std::size_t i = 0; i < graph_.outputs.size(); ++i) {
      const Value& output = graph_.outputs[i];
      if (output.size() > 0 && storage_.place_of(output).buffer != plan_.outputs[i]) copy(output, plan_.outputs[i]);
    }
    for (const Value& value : std::views::reverse(analysis_.order)) {
      if (storage_.is_stored(value) && !value.operands().empty() && !scores_.contains(value)) write(value);
    }
    for (auto& [turn, kernel] : kernels_) plan_.kernels.push_back(std::move(kernel));
    return {std::move(plan_), std::move(attentions_)};
  }

 private:
  void add(const Value& value, Kernel kernel, bool is_copy = false) {
    kernels_.emplace(std::pair(value.serial(), is_copy), std::move(kernel));
  }

  void write(const Value& value) {
    if (const auto found = analysis_.product_of.find(value); found != analysis_.product_of.end()) {
      const Value& product = found->second;
      if (product.as<op::Conv>() != nullptr) return write_conv(product, value);
      product.as<op::MatMul>() != nullptr ? write_matmul(product, value) : write_attention(product, value);
    } else if (value.as<op::Concat>() != nullptr) {
      write_concat(value);
    } else if (takes_whole_buffers(value)) {
      kernel::Ordered ordered{value.op(), operand_types(value), {}, storage_.whole_buffer(value)};
      for (const Value& operand : value.operands()) ordered.operands.push_back(storage_.whole_buffer(operand));
      add(value, {std::move(ordered), {value.origin()}});
    } else if (!storage_.lies_in(value, 0)) {
      const auto writer = KernelWriter::for_value(storage_, value, false);
      add(value,
          writer.kernel(with_fewest_loops(writer.nest(storage_.locate(value, writer.position(), writer.loops())))));
    }
  }

  void write_concat(const Value& concat) {
    const std::vector<op::View> regions = regions_of(*concat.as<op::Concat>(), operand_types(concat), concat.shape());
    for (int part = 0; part < std::ssize(regions); ++part) {
      if (storage_.lies_in(concat, part)) continue;
      // The part's loops from before any reshape are best, but only its own are sure to index the concat affinely.
      for (const Value& value : {without_reshapes(concat.operand(part)), concat.operand(part)}) {
        const auto writer = KernelWriter::for_value(storage_, value, true);
        const auto position = through(regions[part], writer.position(), writer.loops());
        if (!position) continue;
        Kernel kernel =
            writer.kernel(with_fewest_loops(writer.nest(storage_.locate(concat, *position, writer.loops()))));
        kernel.origins.push_back(concat.origin());
        add(concat, std::move(kernel));
        break;
      }
    }
  }

  void copy(const Value& value, int buffer) {
    const auto writer = KernelWriter::for_value(storage_, without_reshapes(value), true);
    add(value, writer.kernel(with_fewest_loops(writer.nest({buffer, writer.position()}))), true);
  }

  /// A dense scratch buffer that holds `value`, for a product that cannot read it where it lies.
  int private_copy(const Value& value, const Value& product) {
    const auto [entry, is_new] = copies_.try_emplace({value.serial(), arithmetic_of(product)});
    if (is_new) copy(value, entry->second = storage_.add_buffer(Buffer::Role::scratch, value.type()));
    return entry->second;
  }

  bool takes_halves(const Value& product) const {
    return has_half_operands(arithmetic_of(product).value_or(Arithmetic::f32), target_);
  }

  /// Whether the buffer of `value` may be narrowed to 16 bits for the sake of one reader.
  bool may_be_rounded(const Value& value) const {
    const auto needs_all_bits = [&](const Value& user) {
      return takes_whole_buffers(user) || (arithmetic_of(user) && !takes_halves(user));
    };
    return !value.operands().empty() && !analysis_.outputs.contains(value) && !takes_whole_buffers(value) &&
           std::ranges::none_of(analysis_.users.at(value), needs_all_bits);
  }

  /// The value under the views of a product's operand, and the position there that `at` stands for.
  std::pair<Value, Affine> source_of(Value value, Affine at, const Sizes& loops, bool is_f16) const {
    while (!storage_.is_stored(value)) {
      if (const auto* view = value.as<op::View>()) {
        const auto inner = through(*view, at, loops);
        if (!inner) break;
        at = *inner;
      } else if (!is_f16 || !target_.stores_half || !value.is(ScalarOp::cast) ||
                 value.operand(0).dtype() != DType::f16) {
        break;
      }
      value = Value(value.operand(0));
    }
    return {value, at};
  }

  Columns conv_input(const Value& conv) {
    const Value& image = conv.operand(0);
    const Sizes loops{image.size() / image.dim(3), image.dim(3)};
    const bool is_half = takes_halves(conv) && !is_byte(image.dtype());
    const bool is_narrow = is_half || is_byte(image.dtype());
    const int64_t multiple =
        is_narrow && conv.as<op::Conv>()->groups == 1 ? ceil_div(target_.row_alignment, is_half ? 2 : 1) : 1;
    const auto usable = [&](const std::optional<Columns>& c) {
      return c && c->first % multiple == 0 && c->pitch % multiple == 0;
    };

    const auto [source, at] =
        source_of(image, {0, dense_strides(loops)}, loops, arithmetic_of(conv) == Arithmetic::f16);
    const auto* input = source.as<op::Input>();
    const bool has_right_type = !is_half || source.dtype() == DType::f16 || may_be_rounded(source);
    const bool is_shared = input != nullptr ? input->shared : source.operands().empty();
    if (has_right_type && !is_shared && usable(as_columns({0, at}, loops, source.size(), target_))) {
      const Access access = storage_.locate(source, at, loops);
      const Buffer& buffer = plan_.buffers[access.buffer];
      const auto columns = as_columns(access, loops, buffer.elements, target_);
      const bool stays_f32 = is_half && buffer.dtype == DType::f32 && buffer.role != Buffer::Role::scratch;
      if (columns && usable(columns) && !stays_f32) return *columns;
      if (storage_.move_out(source)) return {};  // Fusion will run again with `source` in its own buffer.
    }
    return {private_copy(image, conv), 0, loops[1]};
  }

  void write_conv(const Value& conv, const Value& end) {
    const auto writer = KernelWriter::for_epilogue(storage_, conv, end);
    Access store = storage_.locate(end, writer.position(), writer.loops());
    if (const auto columns = as_columns(store, writer.loops(), plan_.buffers[store.buffer].elements, target_)) {
      store.at.strides = {columns->pitch, 1};
    } else {
      storage_.move_out(end);
    }
    const op::Conv& geometry = *conv.as<op::Conv>();
    const Value& filters = conv.operand(1);
    const bool is_lazy = stays_lazy(conv, target_);
    const Shape no_filters{0, filters.dim(1), filters.dim(2), filters.dim(3)};
    add(end, writer.kernel(kernel::Conv{geometry, conv.operand(0).shape(), conv.shape(), conv_input(conv),
                                        is_lazy ? Tensor(filters.dtype(), no_filters) : *filters.constant(),
                                        writer.nest(store), is_lazy ? filters.lazy() : nullptr}));
  }

  Access matmul_operand(const Value& matmul, const Value& operand) {
    const Affine dense{0, broadcast_view(operand.shape(), operand.shape()).strides};
    const auto [source, at] = source_of(operand, dense, operand.shape(), false);
    if (takes_halves(matmul) && source.constant() == nullptr && !may_be_rounded(source)) {
      // A copy from under the views keeps rows as they are, which attention needs of a cache of keys.
      if (tends_to_exceed(source.size(), operand.size())) return {private_copy(operand, matmul), dense};
      return {private_copy(source, matmul), at};
    }
    return storage_.locate(source, at, operand.shape());
  }

  void write_matmul(const Value& matmul, const Value& end) {
    const auto writer = KernelWriter::for_epilogue(storage_, matmul, end);
    add(end, writer.kernel(kernel::MatMul{matmul.as<op::MatMul>()->arithmetic, matmul.operand(0).dim(-1),
                                          matmul_operand(matmul, matmul.operand(0)),
                                          matmul_operand(matmul, matmul.operand(1)),
                                          writer.nest(storage_.locate(end, writer.position(), writer.loops()))}));
  }

  void write_attention(const Value& attention, const Value& end) {
    std::optional<kernel::Attention>& written = attentions_[attention];
    const Value product = analysis_.scores_product(attention);
    if (!product) return;
    const Value& scores = *scores_.insert(without_reshapes(attention.operand(0))).first;
    const auto mixer = KernelWriter::for_epilogue(storage_, attention, end);
    const auto scorer = KernelWriter::for_epilogue(storage_, product, scores, true);
    const op::Attention& op = *attention.as<op::Attention>();
    written = {
        {product.as<op::MatMul>()->arithmetic, product.operand(0).dim(-1), matmul_operand(product, product.operand(0)),
         matmul_operand(product, product.operand(1)), scorer.nest({0, scorer.position()})},
        {op.arithmetic,
         attention.operand(0).dim(-1),
         {},
         matmul_operand(attention, attention.operand(1)),
         mixer.nest(storage_.locate(end, mixer.position(), mixer.loops()))},
        op.zero_for_nan,
        product.origin()};
    Kernel kernel = mixer.kernel(*written);
    std::ranges::copy(scorer.origins(), std::back_inserter(kernel.origins));
    add(end, std::move(kernel));
  }

  const Graph& graph_;
  const Analysis& analysis_;
  const Target& target_;
  Plan plan_;
  Storage storage_;
  std::multimap<std::pair<std::uint64_t, bool>, Kernel> kernels_;  ///< Ordered by value, each before its copies.
  std::map<std::pair<std::uint64_t, std::optional<Arithmetic>>, int> copies_;
  ValueSet scores_;  ///< An attention's kernel computes them, so they get no buffer.
  AttentionKernels attentions_;
};

std::pair<Plan, AttentionKernels> at_fixed_point(const Graph& graph, const Target& target) {
  const Analysis analysis(graph);
  Decisions decisions;
  while (true) {
    store_shared_values(analysis, decisions.stored);
    const std::size_t known = decisions.count();
    auto written = Attempt(graph, analysis, target, decisions).run();
    if (decisions.count() == known) return written;
  }
}

}  // namespace
}  // namespace fusion

Plan fuse(const Graph& graph, const Target& target) {
  auto [plan, attentions] = fusion::at_fixed_point(graph, target);
  if (Obstacles obstacles = fusion::obstacles_to(attentions, plan); !obstacles.empty()) {
    plan = fuse(with_composites_expanded(graph, target, obstacles), target);
    plan.expanded_attentions.merge(obstacles);
  }
  return std::move(plan);
}

}  // namespace anybatch
