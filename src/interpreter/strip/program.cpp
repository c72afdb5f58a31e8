#include "interpreter/strip/program.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

namespace anybatch {
namespace {

using namespace strip;

/// How a strip maps to the loops. A strip with one value for each row of the block is stored as a single row.
struct Layout {
  int64_t rows = 1;
  int64_t columns = unit;
  int row_loop = no_loop;
  int column_loop = no_loop;

  int64_t count() const { return rows * columns; }
  Pitches dense() const { return {columns, 1}; }
  Pitches pitches_of(const Affine& at) const { return {stride_along(at, row_loop), stride_along(at, column_loop)}; }
  /// Whether loops can run on rows with these strides in place, without running past their ends.
  bool suits(Pitches pitches) const { return pitches.column == 1 && columns % unit == 0; }
  /// Whether such memory can also serve as a dense strip.
  bool matches(Pitches pitches) const { return suits(pitches) && (rows == 1 || pitches.row == columns); }
  /// Whether a loop for each row wastes little of its vectors.
  bool has_long_rows() const { return columns % unit == 0 || columns >= 4 * unit; }
};

struct Range {
  int64_t first = 0;
  int64_t last = 0;

  int64_t size() const { return last - first; }

  /// Keeps the i for which 0 <= start + i * step < limit.
  void keep_inside(int64_t start, int64_t step, int64_t limit) {
    if (step < 0) {
      start = limit - 1 - start;
      step = -step;
    }
    if (start >= limit || (start < 0 && step == 0)) {
      last = first;
      return;
    }
    if (start < 0) first = std::max(first, ceil_div(-start, step));
    if (start + (last - 1) * step >= limit) last = std::min(last, ceil_div(limit - start, step));
  }
};

struct alignas(64) CacheLine {
  std::array<std::byte, 64> bytes;
};

/// What a thread keeps from one run to the next, so that a run allocates nothing.
struct Workspace {
  std::vector<CacheLine> scratch;
  std::vector<Operand> strips;  ///< Where the value of each node now is.
  std::vector<int64_t> counters;
};

class Interpreter {
 public:
  Interpreter(const Code& code, const NestMemory& memory) : code_(code), memory_(memory) {
    thread_local Workspace workspace;
    const std::size_t lines = ceil_div(code.scratch_bytes, sizeof(CacheLine));
    if (workspace.scratch.size() < lines) workspace.scratch.resize(lines);
    if (workspace.strips.size() < code.nodes.size()) workspace.strips.resize(code.nodes.size());
    workspace.counters.assign(code.loops.size(), 0);
    scratch_ = reinterpret_cast<std::byte*>(workspace.scratch.data());
    strips_ = workspace.strips;
    counters_ = workspace.counters;
  }

  void run_blocks(int64_t first, int64_t last) {
    int64_t rest = first;
    for (int loop = code_.outer_loops - 1; rest > 0; --loop) {
      const int64_t turns = code_.block.turns_of(loop);
      const int64_t blocks = ceil_div(code_.loops[loop], turns);
      counters_[loop] = rest % blocks * turns;
      rest /= blocks;
    }
    for (int64_t block = first; block < last; ++block) {
      for (const Pass& pass : code_.passes) {
        do {
          run_pass(pass, turns_left(code_.block.row_loop), turns_left(code_.block.column_loop));
        } while (pass.repeats && advance(code_.outer_loops, static_cast<int>(code_.loops.size())));
      }
      advance(0, code_.outer_loops);
    }
  }

  void run_tile(std::span<const int64_t> corner, const SumTile& tile) {
    const Block& block = code_.block;
    std::ranges::copy(corner, counters_.begin());
    const int64_t columns = std::min(tile.columns, capacity);
    const int64_t rows = capacity / columns;
    sums_pitch_ = tile.pitch;
    for (int64_t r = 0; r < tile.rows; r += rows) {
      for (int64_t c = 0; c < tile.columns; c += columns) {
        counters_[block.row_loop] = corner[block.row_loop] + r;
        counters_[block.column_loop] = corner[block.column_loop] + c;
        sums_ = static_cast<const std::byte*>(tile.sums) + (r * tile.pitch + c) * sizeof(float);
        run_pass(code_.passes[0], std::min(rows, tile.rows - r), std::min(columns, tile.columns - c));
      }
    }
  }

 private:
  /// Moves the loops [first, last) to their next block, or back to their first and returns false.
  bool advance(int first, int last) {
    for (int loop = last - 1; loop >= first; --loop) {
      counters_[loop] += code_.block.turns_of(loop);
      if (counters_[loop] < code_.loops[loop]) return true;
      counters_[loop] = 0;
    }
    return false;
  }

  int64_t turns_left(int loop) const {
    return loop == no_loop ? 1 : std::min(code_.block.turns_of(loop), code_.loops[loop] - counters_[loop]);
  }

  void run_pass(const Pass& pass, int64_t rows, int64_t columns) {
    const Block& block = code_.block;
    layouts_ = {Layout{}, Layout{1, rows, no_loop, block.row_loop}, Layout{1, columns, no_loop, block.column_loop},
                Layout{rows, columns, block.row_loop, block.column_loop}};
    const Node& store = code_.nodes.back();
    const int stored = pass.instructions.back().node + 1 == std::ssize(code_.nodes) ? store.operands[0] : -1;
    for (const Instruction& instruction : pass.instructions) {
      const Node& node = code_.nodes[instruction.node];
      const Layout& layout = layout_of(node);
      Results strip{scratch_ + instruction.scratch_offset, layout.columns, layout.rows, layout.columns};
      if (instruction.node == stored) {
        const Affine& at = std::get<action::Store>(store.action).at;
        const Pitches pitches = layout.pitches_of(at);
        if (std::holds_alternative<action::Apply>(node.action) ? layout.suits(pitches) : layout.matches(pitches)) {
          strip.data = address_to_store(store, at);
          if (layout.rows > 1) strip.pitch = pitches.row;
        }
      }
      strips_[instruction.node] =
          std::visit([&](const auto& action) { return execute(action, node, strip); }, node.action);
    }
  }

  Operand dense(const Node& node, const void* data) const {
    return node.extent == Extent::uniform ? Operand{data} : Operand{data, -1, layout_of(node).columns};
  }

  // Each of these returns where the node's value is: in `strip`, unless it already lies somewhere else. Only an Apply
  // may be given a strip that is not dense.

  static Operand execute(const action::Constant& constant, const Node&, const Results&) {
    return {constant.strip.data()};
  }

  Operand execute(const action::Accumulator&, const Node& node, const Results& strip) const {
    return read(node, sums_, {sums_pitch_, 1}, strip);
  }

  Operand execute(const action::Load& load, const Node& node, const Results& strip) const {
    const Layout& layout = layout_of(node);
    if (!holds_everywhere(load.guards, layout)) {
      node.move(strip.data, layout.dense(), &load.outside, {}, layout.rows, layout.columns);
    } else if (node.arity == 0) {
      const Affine& at = load.from.at;
      return read(node, buffer_of(load) + position(at) * node.element_size, layout.pitches_of(at), strip);
    }
    move_inside(node.move, load, node, strip.at<std::byte>(0, 0));
    return dense(node, strip.data);
  }

  Operand execute(const action::Inside& inside, const Node& node, const Results& strip) const {
    const Layout& layout = layout_of(node);
    const std::int32_t yes = 1;
    std::fill_n(strip.at<std::int32_t>(0, 0), layout.count(), 0);
    for_each_part_inside(inside.bounds, layout, [&](Range rows, Range columns) {
      node.move(strip.at<std::int32_t>(rows.first, columns.first), layout.dense(), &yes, {}, rows.size(),
                columns.size());
    });
    return dense(node, strip.data);
  }

  Operand execute(const action::Spread&, const Node& node, const Results& strip) const {
    const Extent from = code_.nodes[node.operands[0]].extent;
    const void* values = strips_[node.operands[0]].data;
    const Layout& layout = layout_of(node);
    if (node.may_be_view && layout.has_long_rows()) {
      if (from == Extent::per_column) return {values, -1, 0};
      if (from == Extent::per_row && layout.columns > unit) {
        node.move(strip.data, {unit, 1}, values, {1, 0}, layout.rows, unit);
        return {strip.data, 0, unit};
      }
    }
    const Pitches pitches{from == Extent::per_row ? 1 : 0, from == Extent::per_column ? 1 : 0};
    node.move(strip.data, layout.dense(), values, pitches, layout.rows, layout.columns);
    return dense(node, strip.data);
  }

  Operand execute(const action::Apply& apply, const Node& node, const Results& strip) {
    bool is_dense = strip.pitch == strip.columns;
    for (int i = 0; i < node.arity; ++i) {
      const Operand& x = operands_[i] = strips_[node.operands[i]];
      is_dense &= x.pitch == (x.mask & strip.columns);
    }
    apply.compute(is_dense ? Results{strip.data, 0, 1, strip.rows * strip.columns} : strip, operands_.data());
    return node.extent == Extent::uniform ? Operand{strip.data} : Operand{strip.data, -1, strip.pitch};
  }

  Operand execute(const action::Reduce& reduce, const Node& node, const Results&) const {
    auto* totals = static_cast<std::byte*>(const_cast<void*>(strips_[node.operands[0]].data));
    if (reduce.loads) {
      move_inside(reduce.keep_greater, *reduce.loads, node, totals);
      return dense(node, totals);
    }
    const Node& terms = code_.nodes[node.operands[1]];
    const Layout& layout = layout_of(terms);
    if (terms.extent == node.extent) {
      reduce.fold(totals, strips_[node.operands[1]].data, 1, layout.count());
    } else {
      reduce.fold(totals, strips_[node.operands[1]].data, layout.rows, layout.columns);
    }
    return dense(node, totals);
  }

  Operand execute(const action::Store& store, const Node& node, const Results&) const {
    const Layout& layout = layout_of(node);
    std::byte* to = address_to_store(node, store.at);
    const Operand& from = strips_[node.operands[0]];
    const Pitches pitches = layout.pitches_of(store.at);
    if (from.data != to || !layout.suits(pitches)) {
      node.move(to, pitches, from.data, {from.pitch, 1}, layout.rows, layout.columns);
    }
    return {};
  }

  Operand read(const Node& node, const std::byte* from, Pitches pitches, const Results& strip) const {
    const Layout& layout = layout_of(node);
    if (layout.matches(pitches)) return dense(node, from);
    if (layout.suits(pitches) && node.may_be_view) return {from, -1, pitches.row};
    node.move(strip.data, layout.dense(), from, pitches, layout.rows, layout.columns);
    return dense(node, strip.data);
  }

  /// Moves into `strip` the elements for which the load's guards hold.
  void move_inside(Move move, const action::Load& load, const Node& node, std::byte* strip) const {
    const Layout& layout = layout_of(node);
    const Pitches pitches = layout.pitches_of(load.from.at);
    const std::byte* buffer = buffer_of(load);
    const int64_t start = position(load.from.at);
    const bool gathers = node.arity == 1 && std::holds_alternative<action::Load>(node.action);
    for_each_part_inside(load.guards, layout, [&](Range rows, Range columns) {
      const int64_t corner = start + rows.first * pitches.row + columns.first * pitches.column;
      std::byte* to = strip + (rows.first * layout.columns + columns.first) * node.element_size;
      if (gathers) return gather(node, buffer, corner, pitches, rows, columns, to);
      move(to, layout.dense(), buffer + corner * node.element_size, pitches, rows.size(), columns.size());
    });
  }

  void gather(const Node& node, const std::byte* buffer, int64_t corner, Pitches pitches, Range rows, Range columns,
              std::byte* to) const {
    const Extent indexed = code_.nodes[node.operands[0]].extent;
    const auto* indices = static_cast<const int64_t*>(strips_[node.operands[0]].data);
    const int64_t width = layout_of(node).columns;
    for (int64_t r = rows.first; r < rows.last; ++r, corner += pitches.row, to += width * node.element_size) {
      if (indexed == Extent::uniform || indexed != node.extent) {
        const int64_t start = corner + indices[indexed == Extent::uniform ? 0 : r];
        node.move(to, {0, 1}, buffer + start * node.element_size, pitches, 1, columns.size());
        continue;
      }
      const int64_t* index = indices + r * width + columns.first;
      visit_dtype(node.dtype, [&]<class T>(std::type_identity<T>) {
        for (int64_t c = 0; c < columns.size(); ++c) {
          std::memcpy(to + c * sizeof(T), buffer + (corner + c * pitches.column + index[c]) * sizeof(T), sizeof(T));
        }
      });
    }
  }

  bool holds_everywhere(const std::vector<Bound>& bounds, const Layout& layout) const {
    return std::ranges::all_of(bounds, [&](const Bound& bound) {
      const Pitches pitches = layout.pitches_of(bound.position);
      const int64_t start = position(bound.position);
      const int64_t down = pitches.row * (layout.rows - 1);
      const int64_t across = pitches.column * (layout.columns - 1);
      return start + std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0) >= 0 &&
             start + std::max<int64_t>(down, 0) + std::max<int64_t>(across, 0) < bound.size.number();
    });
  }

  /// Calls `f(rows, columns)` for rectangles that together are where all the bounds hold.
  template <class F>
  void for_each_part_inside(const std::vector<Bound>& bounds, const Layout& layout, F f) const {
    const bool slanted = std::ranges::any_of(bounds, [&](const Bound& bound) {
      const Pitches pitches = layout.pitches_of(bound.position);
      return pitches.row != 0 && pitches.column != 0;
    });
    const int64_t height = slanted ? 1 : layout.rows;
    for (int64_t top = 0; top < layout.rows; top += height) {
      Range rows{top, top + height};
      Range columns{0, layout.columns};
      for (const Bound& bound : bounds) {
        const Pitches pitches = layout.pitches_of(bound.position);
        if (pitches.column == 0) {
          rows.keep_inside(position(bound.position), pitches.row, bound.size);
        } else {
          columns.keep_inside(position(bound.position) + top * pitches.row, pitches.column, bound.size);
        }
      }
      if (rows.size() > 0 && columns.size() > 0) f(rows, columns);
    }
  }

  int64_t position(const Affine& at) const {
    int64_t sum = at.offset.number();
    for (std::size_t loop = 0; loop < counters_.size(); ++loop) sum += counters_[loop] * at.strides[loop].number();
    return sum;
  }

  const std::byte* buffer_of(const action::Load& load) const {
    return memory_.buffers[load.from.buffer].of(memory_.sample);
  }

  std::byte* address_to_store(const Node& store, const Affine& at) const {
    return memory_.result + position(at) * store.element_size;
  }

  const Layout& layout_of(const Node& node) const { return layouts_[static_cast<std::size_t>(node.extent)]; }

  const Code& code_;
  const NestMemory& memory_;
  std::byte* scratch_ = nullptr;
  std::span<Operand> strips_;
  std::span<int64_t> counters_;
  std::array<Operand, most_operands> operands_;  ///< Of an Apply.
  std::array<Layout, 4> layouts_;                ///< By extent.
  const std::byte* sums_ = nullptr;
  int64_t sums_pitch_ = 0;
};

}  // namespace

StripProgram::StripProgram(const LoopNest& nest) {
  const LoopNest joined = with_fewest_loops(nest);
  code_ = compile(joined, best_block(joined));
  for (int loop = 0; loop < code_.outer_loops; ++loop) {
    blocks_ *= ceil_div(code_.loops[loop], code_.block.turns_of(loop));
  }
  cycles_ = element_count(code_.loops) * std::ssize(code_.nodes) / 8;
}

void StripProgram::run(const NestMemory& memory, int64_t first, int64_t last) const {
  Interpreter(code_, memory).run_blocks(first, last);
}

StripEpilogue::StripEpilogue(const LoopNest& nest) {
  const int last = static_cast<int>(nest.loops.size()) - 1;
  code_ = compile(nest, {last - 1, last});
}

void StripEpilogue::run(const NestMemory& memory, std::span<const int64_t> corner, const SumTile& tile) const {
  Interpreter(code_, memory).run_tile(corner, tile);
}

}  // namespace anybatch
