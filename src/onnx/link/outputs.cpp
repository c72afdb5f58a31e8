#include <algorithm>
#include <ranges>

#include "base/error.hpp"
#include "base/text.hpp"
#include "onnx/link/steps.hpp"

namespace anybatch::onnx {
namespace {

/// The hint has the outputs of the node of that name, else the names that hold it, else the model's last tensors.
Error no_such_tensor(const LinkedModel& linked, const std::string& name) {
  std::vector<std::string> all;
  std::vector<std::string> alike;
  for (const Node& node : std::views::reverse(linked.main.nodes)) {
    for (const Slot slot : node.outputs) {
      if (slot == no_slot || node.reads.empty()) continue;
      all.push_back(linked.slots[slot].name);
      if (node.name == name || all.back().find(name) != std::string::npos) alike.push_back(all.back());
    }
  }
  return {ErrorKind::bad_option, fmt::format("outputs: the model has no tensor named '{}'", name),
          alike.empty() ? "from its end, its tensors are " + quoted_list(all) : "it has " + quoted_list(alike)};
}

}  // namespace

void cut_to_outputs(LinkedModel& linked, const std::vector<std::string>& names) {
  Block& main = linked.main;
  const std::vector<ValueInfoProto> declared = std::exchange(main.declared_outputs, {});
  main.outputs.clear();
  std::vector<bool> needed(linked.slots.size());
  for (const std::string& name : names) {
    if (!linked.named.contains(name)) throw no_such_tensor(linked, name);
    const Slot slot = linked.named.at(name);
    if (needed[slot]) continue;
    needed[slot] = true;
    main.outputs.push_back(slot);
    // What a file says of the tensors inside it is often stale, so lowering finds their types.
    const auto own = std::ranges::find(declared, name, &ValueInfoProto::name);
    main.declared_outputs.push_back(own != declared.end() ? *own : ValueInfoProto{name});
  }
  const auto is_needed = [&](Slot slot) { return slot != no_slot && needed[slot]; };
  for (const Node& node : std::views::reverse(main.nodes)) {
    if (std::ranges::none_of(node.outputs, is_needed)) continue;
    for (const Slot slot : node.reads) needed[slot] = true;
  }
  std::erase_if(main.nodes, [&](const Node& node) { return std::ranges::none_of(node.outputs, is_needed); });
  std::erase_if(main.inputs, std::not_fn(is_needed));
  std::erase_if(linked.named, [&](const auto& entry) { return !is_needed(entry.second); });
}

}  // namespace anybatch::onnx
