#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <protozero/pbf_writer.hpp>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "onnx/operators.hpp"
#include "onnx/stages.hpp"

namespace anybatch::onnx {
namespace {

std::string operator_tables() {
  std::string text;
  for (const Family& family : families()) {
    text += fmt::format("\n## {}\n\n| Operator | Attributes | Notes |\n| --- | --- | --- |\n", family.title);
    for (const Operator& op : family.operators) {
      std::string notes = op.is(Trait::on_host) ? "host step" : "";
      if (op.is(Trait::pools_regions)) notes += " for a maximum, or with no sampling_ratio";
      if (op.is(Trait::any_domain)) notes += notes.empty() ? "any domain" : "; any domain";
      if (!op.shape_inputs.empty()) notes += notes.empty() ? "shape inputs" : "; shape inputs";
      for (const int input : op.shape_inputs)
        notes += fmt::format("{} {}", input == op.shape_inputs.front() ? ':' : ',', input);
      const std::string opsets = op.last_opset < latest_opset ? fmt::format(", to opset {}", op.last_opset) : "";
      text += fmt::format("| {}{} | {} | {} |\n", op.name, opsets, op.attributes, notes);
    }
  }
  return text;
}

TEST(Operators, TheManualListsWhatTheCodeSupports) {
  const auto path = std::filesystem::path(ANYBATCH_SOURCE_DIR) / "docs/operators.md";
  constexpr std::string_view mark = "<!-- Generated from here on: run the C++ tests with ANYBATCH_UPDATE_DOCS=1. -->\n";
  const std::string manual = read_file(path);
  ASSERT_NE(manual.find(mark), std::string::npos);
  const std::string current = manual.substr(0, manual.find(mark) + mark.size()) + operator_tables();
  if (std::getenv("ANYBATCH_UPDATE_DOCS") != nullptr) write_atomically(path, current);
  EXPECT_TRUE(read_file(path) == current) << "run this test with ANYBATCH_UPDATE_DOCS=1";
}

/// A protocol buffer of numbered fields.
std::string message(std::initializer_list<std::pair<int, std::variant<int, std::string>>> fields) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  for (const auto& [number, value] : fields) {
    if (const int* integer = std::get_if<int>(&value)) {
      writer.add_int64(number, *integer);
    } else {
      writer.add_string(number, std::get<std::string>(value));
    }
  }
  return bytes;
}

/// y = MatMul(x, w), for float w [3, 2] and x of any shape.
Model product_model() {
  const std::string node = message({{1, "x"}, {1, "w"}, {2, "y"}, {4, "MatMul"}});
  const std::string w = message({{1, 3}, {1, 2}, {2, 1}, {8, "w"}, {9, std::string("twenty-four bytes of 3x2")}});
  const std::string x = message({{1, "x"}, {2, message({{1, message({{1, 1}})}})}});
  const std::string graph = message({{1, node}, {5, w}, {11, x}, {12, message({{1, "y"}})}});
  return Model::parse({Bytes::owning(message({{7, graph}, {8, message({{2, 17}})}}))});
}

const std::byte* weights_of(const Stage& stage) {
  for (const Value& value : topological_order(stage.graph)) {
    if (value.as<op::Conv>() != nullptr) return value.operand(1).constant()->bytes().data();
  }
  return nullptr;
}

TEST(Lowering, AnotherInputSizeSharesTheRearrangedWeights) {
  const Model model = product_model();
  const Stage short_text = lower(model, std::vector<StageInput>{{{DType::f32, {1, 5, 3}}}});
  const Stage long_text = lower(model, std::vector<StageInput>{{{DType::f32, {1, 9, 3}}}});
  EXPECT_EQ(long_text.graph.outputs.at(0).shape(), (Shape{1, 9, 2}));
  ASSERT_NE(weights_of(short_text), nullptr);
  EXPECT_EQ(weights_of(short_text), weights_of(long_text));
}

}  // namespace
}  // namespace anybatch::onnx
