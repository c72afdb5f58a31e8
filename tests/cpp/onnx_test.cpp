#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.hpp"
#include "base/files.hpp"
#include "onnx/operators.hpp"

namespace anybatch::onnx {
namespace {

std::string operator_tables() {
  std::string text;
  for (const Family& family : families()) {
    text += fmt::format("\n## {}\n\n| Operator | Attributes | Notes |\n| --- | --- | --- |\n", family.title);
    for (const Operator& op : family.operators) {
      std::string notes = op.is(Trait::on_host) ? "host step" : "";
      if (op.is(Trait::any_domain)) notes += notes.empty() ? "any domain" : "; any domain";
      for (const int input : op.shape_inputs)
        notes += fmt::format("{}{}", notes.empty() ? "shape inputs: " : ", ", input);
      text += fmt::format("| {} | {} | {} |\n", op.name, op.attributes, notes);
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

}  // namespace
}  // namespace anybatch::onnx
