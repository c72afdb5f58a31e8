#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

std::map<std::string, Attribute> attributes_of(const Node& node) {
  std::map<std::string, Attribute> attributes;
  for (const auto& entry : node.attributes) {
    const auto refuse = [&]() -> Attribute {
      throw unsupported("a callable cannot be given the attribute '{}', which is no number, text or tensor",
                        entry.first);
    };
    attributes[entry.first] = std::visit(Overloaded{[&](std::monostate) { return refuse(); },
                                                    [&](const std::shared_ptr<const GraphProto>&) { return refuse(); },
                                                    [](const TensorProto& tensor) { return Attribute(tensor.load()); },
                                                    [](const auto& plain) { return Attribute(plain); }},
                                         entry.second->value);
  }
  return attributes;
}

Operands lower_callable(const NodeContext& node) {
  const std::map<std::string, Attribute> attributes = attributes_of(node.node());
  node.need_all_values();
  std::vector<std::optional<Tensor>> inputs(node.input_count());
  for (int i = 0; i < node.input_count(); ++i) {
    if (node.has_input(i)) inputs[i] = known(node.input(i));
  }
  const std::vector<Tensor> outputs = node.node().callable(inputs, attributes);
  if (std::ssize(outputs) != node.output_count()) {
    throw Error(ErrorKind::bad_option,
                fmt::format("its callable gave {} outputs, but it has {}", outputs.size(), node.output_count()));
  }
  Operands results;
  for (const Tensor& output : outputs) results.emplace_back(constant(output));
  return results;
}

}  // namespace

const Operator& callable_operator() {
  static const Operator callable{"callable", lower_callable, "", Trait::on_host};
  return callable;
}

}  // namespace anybatch::onnx
