#pragma once

#include <string>
#include <vector>

#include "diagnostics/measure.hpp"
#include "diagnostics/verify.hpp"

namespace anybatch::cli {

/// All that the page shows: names, shapes and statistics, but no weight and no sample.
struct Findings {
  std::string model;
  Report report;
  engine::Verification verification;
  bool made_up_samples = false;
  std::int64_t timed_batch = 0;
  std::vector<engine::LayerTime> times;
};

std::string verify_page(const Findings& findings);

/// A header and a row for each comparison, for `print_table` or `html::table`.
std::vector<std::vector<std::string>> comparison_rows(const std::string& title,
                                                      const std::vector<engine::Comparison>& comparisons,
                                                      bool with_errors);

}  // namespace anybatch::cli
