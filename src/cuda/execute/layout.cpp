#include "cuda/execute/layout.hpp"

#include <algorithm>
#include <cmath>

namespace anybatch::cuda {
namespace {

int64_t take(Layout& layout, int64_t bytes) {
  return std::exchange(layout.bytes, layout.bytes + round_up(bytes, buffer_alignment));
}

void place_arena(Layout& layout) {
  if (layout.parts.size() == 1) {
    const SizedPlan::Arena& arena = layout.parts.front().sized->arena();
    std::ranges::transform(arena.offsets, layout.offsets.begin(), [&](int64_t one) { return one * layout.samples; });
    layout.bytes = arena.bytes * layout.samples;
    return;
  }
  std::vector<int64_t> totals(layout.offsets.size());
  for (const Part& part : layout.parts) {
    for (std::size_t i = 0; i < totals.size(); ++i) totals[i] += part.count * part.sized->sample_strides[i];
  }
  layout.bytes = layout.tuned().lifetimes.place(totals, layout.offsets);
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

/// Places either the inputs or the outputs, and of those either the ones that are `staged` or the others.
template <class Ports>
void place_ports(Layout& layout, const std::vector<int>& buffers, Ports Bindings::*ports, bool staged,
                 std::vector<Layout::Crossing>& placed) {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const auto is_on_host = [&](const Part& part) {
      return part.bindings != nullptr && (part.bindings->*ports)[i].memory == Memory::host;
    };
    if (std::ranges::any_of(layout.parts, is_on_host) != staged) continue;
    const std::vector<Layout::Crossing> crossings = crossings_of(layout, buffers[i], ports, i);
    const Address outside = address_of(crossings.front().outside);
    if (!staged && crossings.size() == 1 && outside != 0 && outside % buffer_alignment == 0) {
      layout.in_place.emplace_back(buffers[i], outside);
      continue;
    }
    const int64_t start = layout.offsets[buffers[i]] = take(layout, crossings.back().offset + crossings.back().bytes);
    for (const Layout::Crossing& each : crossings)
      placed.push_back({each.outside, each.memory, start + each.offset, each.bytes});
  }
}

}  // namespace

Layout::Layout(std::vector<Part> parts) : parts(std::move(parts)), offsets(tuned().plan.buffers.size()) {
  for (const Part& part : this->parts) {
    samples += part.count;
    work += static_cast<double>(part.count) * part.sized->weight;
  }
  place_arena(*this);
  tables = bytes;
  for (const Part& part : this->parts) bytes += std::ssize(part.sized->tables);
  const Plan& plan = tuned().plan;
  place_ports(*this, plan.inputs, &Bindings::inputs, false, inputs);
  place_ports(*this, plan.outputs, &Bindings::outputs, false, outputs);
  staged_inputs = bytes;
  place_ports(*this, plan.inputs, &Bindings::inputs, true, inputs);
  staged_outputs = bytes;
  place_ports(*this, plan.outputs, &Bindings::outputs, true, outputs);
}

std::vector<Layout> cut(std::span<const Part> parts, std::span<const double> costs, double pieces) {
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
      layouts.emplace_back(std::exchange(taken, {}));
      left = each;
    }
  }
  if (!taken.empty()) layouts.emplace_back(std::move(taken));
  return layouts;
}

}  // namespace anybatch::cuda
