#include "cuda/execute/layout.hpp"

#include <algorithm>
#include <cmath>

namespace anybatch::cuda {
namespace {

/// The kernels of larger work fill the GPU one at a time, and gain more from a small arena, which stays in L2.
constexpr int64_t largest_arena_for_branches = int64_t{128} << 20;

/// How an input or an output reaches the kernels.
enum class Route : std::uint8_t { on_gpu, staged, mapped };

int64_t take(Layout& layout, int64_t bytes) {
  return std::exchange(layout.end, layout.end + round_up(bytes, buffer_alignment));
}

void place_arena(Layout& layout) {
  if (layout.parts.size() == 1) {
    const SizedPlan& sized = *layout.parts.front().sized;
    layout.has_branches = sized.tuned.branches && sized.arena(true).bytes * layout.samples <=
                                                      std::min(largest_arena_for_branches, sized.tuned.room / 16);
    const SizedPlan::Arena& arena = sized.arena(layout.has_branches);
    std::ranges::transform(arena.offsets, layout.offsets.begin(), [&](int64_t one) { return one * layout.samples; });
    layout.end = arena.bytes * layout.samples;
    return;
  }
  std::vector<int64_t> totals(layout.offsets.size());
  for (const Part& part : layout.parts) {
    for (std::size_t i = 0; i < totals.size(); ++i) totals[i] += part.count * part.sized->sample_strides[i];
  }
  layout.end = layout.tuned().lifetimes.place(totals, layout.offsets);
}

/// The caller's memory for one input or output, with a crossing for each part, at offsets from the buffer's start.
template <class Ports>
std::vector<Layout::Crossing> crossings_of(const Layout& layout, int buffer, Ports Bindings::*ports, std::size_t i) {
  const bool is_shared = layout.tuned().plan.buffers[buffer].shared;
  std::vector<Layout::Crossing> crossings;
  int64_t offset = 0;
  for (const Part& part : std::span(layout.parts).first(is_shared ? 1 : layout.parts.size())) {
    Layout::Crossing crossing{nullptr, Memory::gpu, offset, part.sized->bytes[buffer] * (is_shared ? 1 : part.count)};
    if (part.bindings != nullptr) {
      const auto& port = (part.bindings->*ports)[i];
      crossing.outside = const_cast<std::byte*>(port.data) + part.first * part.sized->sample_strides[buffer];
      crossing.memory = port.memory;
    }
    offset += crossings.emplace_back(crossing).bytes;
  }
  return crossings;
}

/// A Jetson's GPU does not cache pinned memory, so what a kernel reads many times over is still worth a copy.
template <class Ports>
Route route_of(const Layout& layout, int buffer, Ports Bindings::*ports, std::size_t i, bool may_map) {
  const auto is_on_host = [&](const Part& part) {
    return part.bindings != nullptr && (part.bindings->*ports)[i].memory == Memory::host;
  };
  if (std::ranges::none_of(layout.parts, is_on_host)) return Route::on_gpu;
  const bool maps = may_map && !layout.tuned().reread.contains(buffer) && std::ranges::all_of(layout.parts, is_on_host);
  return maps ? Route::mapped : Route::staged;
}

/// Places either the inputs or the outputs, and of those the ones that take `route`.
template <class Ports>
void place_ports(Layout& layout, const std::vector<int>& buffers, Ports Bindings::*ports, Route route, bool may_map,
                 std::vector<Layout::Crossing>& placed) {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (route_of(layout, buffers[i], ports, i, may_map) != route) continue;
    if (route == Route::mapped) layout.mapped.push_back(buffers[i]);
    const std::vector<Layout::Crossing> crossings = crossings_of(layout, buffers[i], ports, i);
    const Address outside = address_of(crossings.front().outside);
    if (route == Route::on_gpu && crossings.size() == 1 && outside != 0 && outside % buffer_alignment == 0) {
      layout.in_place.emplace_back(buffers[i], outside);
      continue;
    }
    const int64_t start = layout.offsets[buffers[i]] = take(layout, crossings.back().offset + crossings.back().bytes);
    for (const Layout::Crossing& each : crossings)
      placed.push_back({each.outside, each.memory, start + each.offset, each.bytes});
  }
}

}  // namespace

Layout::Layout(std::vector<Part> parts, bool may_map) : parts(std::move(parts)), offsets(tuned().plan.buffers.size()) {
  for (const Part& part : this->parts) {
    samples += part.count;
    work += static_cast<double>(part.count) * part.sized->weight;
  }
  place_arena(*this);
  tables = end;
  for (const Part& part : this->parts) end += std::ssize(part.sized->tables);
  const Plan& plan = tuned().plan;
  const auto place_inputs = [&](Route route) {
    place_ports(*this, plan.inputs, &Bindings::inputs, route, may_map, inputs);
  };
  const auto place_outputs = [&](Route route) {
    place_ports(*this, plan.outputs, &Bindings::outputs, route, may_map, outputs);
  };
  place_inputs(Route::on_gpu);
  place_outputs(Route::on_gpu);
  staged_inputs = end;
  place_inputs(Route::staged);
  staged_outputs = end;
  place_outputs(Route::staged);
  bytes = end;
  place_inputs(Route::mapped);
  place_outputs(Route::mapped);
}

std::vector<Layout> cut(std::span<const Part> parts, std::span<const double> costs, double pieces, bool may_map) {
  constexpr double short_of_rounding = 1 - 1e-9;
  double total = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) total += static_cast<double>(parts[i].count) * costs[i];
  const double each = total / pieces * short_of_rounding;

  std::vector<Layout> layouts;
  std::vector<Part> taken;
  double left = each;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    for (Part rest = parts[i]; rest.count > 0;) {
      const auto count = static_cast<int64_t>(std::min(std::ceil(left / costs[i]), static_cast<double>(rest.count)));
      taken.push_back({rest.sized, rest.bindings, rest.first, count});
      rest.first += count;
      rest.count -= count;
      left -= static_cast<double>(count) * costs[i];
      if (left > 0) continue;
      layouts.emplace_back(std::exchange(taken, {}), may_map);
      left = each;
    }
  }
  if (!taken.empty()) layouts.emplace_back(std::move(taken), may_map);
  return layouts;
}

}  // namespace anybatch::cuda
