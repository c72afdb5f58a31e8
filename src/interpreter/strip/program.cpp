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
  /// Whether memory with these strides can serve as the strip in place, with no loop running past its end.
  bool matches(Pitches pitches) const {
    return pitches.column == 1 && (rows == 1 || pitches.row == columns) && columns % unit == 0;
  }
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
  std::vector<const std::byte*> strips;  ///< Where the value of each node now is.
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
    for (const Instruction& instruction : pass.instructions) {
      const Node& node = code_.nodes[instruction.node];
      std::byte* strip = scratch_ + instruction.scratch_offset;
      if (instruction.node == store.operands[0] && pass.instructions.back().node + 1 == std::ssize(code_.nodes)) {
        const Affine& at = std::get<action::Store>(store.action).at;
        if (layout_of(store).matches(layout_of(store).pitches_of(at))) strip = address_to_store(store, at);
      }
      strips_[instruction.node] =
          std::visit([&](const auto& action) { return execute(action, node, strip); }, node.action);
    }
  }

  // Each of these returns where the node's value is: in `strip`, unless it already lies somewhere else.

  static const std::byte* execute(const action::Constant& constant, const Node&, std::byte*) {
    return reinterpret_cast<const std::byte*>(constant.strip.data());
  }

  const std::byte* execute(const action::Accumulator&, const Node& node, std::byte* strip) const {
    return read(node, sums_, {sums_pitch_, 1}, strip);
  }

  const std::byte* execute(const action::Load& load, const Node& node, std::byte* strip) const {
    const Layout& layout = layout_of(node);
    if (!holds_everywhere(load.guards, layout)) {
      node.move(strip, layout.dense(), &load.outside, {}, layout.rows, layout.columns);
    } else if (node.arity == 0) {
      const Affine& at = load.from.at;
      return read(node, buffer_of(load) + position(at) * node.element_size, layout.pitches_of(at), strip);
    }
    move_inside(node.move, load, node, strip);
    return strip;
  }

  const std::byte* execute(const action::Inside& inside, const Node& node, std::byte* strip) const {
    const Layout& layout = layout_of(node);
    auto* flags = reinterpret_cast<std::int32_t*>(strip);
    const std::int32_t yes = 1;
    std::fill_n(flags, layout.count(), 0);
    for_each_part_inside(inside.bounds, layout, [&](Range rows, Range columns) {
      node.move(flags + rows.first * layout.columns + columns.first, layout.dense(), &yes, {}, rows.size(),
                columns.size());
    });
    return strip;
  }

  const std::byte* execute(const action::Spread&, const Node& node, std::byte* strip) const {
    const Extent from = code_.nodes[node.operands[0]].extent;
    const Pitches pitches{from == Extent::per_row ? 1 : 0, from == Extent::per_column ? 1 : 0};
    const Layout& layout = layout_of(node);
    node.move(strip, layout.dense(), strips_[node.operands[0]], pitches, layout.rows, layout.columns);
    return strip;
  }

  const std::byte* execute(const action::Apply& apply, const Node& node, std::byte* strip) const {
    std::array<Operand, 3> operands;
    for (int i = 0; i < node.arity; ++i) {
      const int x = node.operands[i];
      operands[i] = {strips_[x], code_.nodes[x].extent == Extent::uniform ? 0 : -1};
    }
    apply.compute(strip, operands.data(), layout_of(node).count());
    return strip;
  }

  const std::byte* execute(const action::Reduce& reduce, const Node& node, std::byte*) const {
    auto* totals = const_cast<std::byte*>(strips_[node.operands[0]]);
    if (reduce.loads) {
      move_inside(reduce.keep_greater, *reduce.loads, node, totals);
      return totals;
    }
    const Node& terms = code_.nodes[node.operands[1]];
    const Layout& layout = layout_of(terms);
    if (terms.extent == node.extent) {
      reduce.fold(totals, strips_[node.operands[1]], 1, layout.count());
    } else {
      reduce.fold(totals, strips_[node.operands[1]], layout.rows, layout.columns);
    }
    return totals;
  }

  const std::byte* execute(const action::Store& store, const Node& node, std::byte*) const {
    const Layout& layout = layout_of(node);
    std::byte* to = address_to_store(node, store.at);
    const std::byte* from = strips_[node.operands[0]];
    const Pitches pitches = layout.pitches_of(store.at);
    if (from != to || !layout.matches(pitches)) {
      node.move(to, pitches, from, layout.dense(), layout.rows, layout.columns);
    }
    return to;
  }

  const std::byte* read(const Node& node, const std::byte* from, Pitches pitches, std::byte* strip) const {
    const Layout& layout = layout_of(node);
    if (layout.matches(pitches)) return from;
    node.move(strip, layout.dense(), from, pitches, layout.rows, layout.columns);
    return strip;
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
    const auto* indices = reinterpret_cast<const int64_t*>(strips_[node.operands[0]]);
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
  std::span<const std::byte*> strips_;
  std::span<int64_t> counters_;
  std::array<Layout, 4> layouts_;  ///< By extent.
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
