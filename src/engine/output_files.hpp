#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "anybatch/options.hpp"
#include "data/dataset.hpp"

// An output may overwrite only an earlier output of the same kind, and never a file that is being read.
namespace anybatch::engine {

enum class OutputKind : std::uint8_t { engine, calib_cache, arrays, names, json, page, drawing };

struct OutputFile {
  std::filesystem::path path;  ///< Empty if it is not asked for.
  OutputKind kind = OutputKind::engine;
};

/// Throws if one of `outputs`, or the calibration cache that `options` ask for, cannot be written or would replace what
/// must stay: a file of another kind, another of the outputs, `model` or its weights, or a file of `data` or `calib`.
void check_outputs(std::vector<OutputFile> outputs, const Options& options = {},
                   const std::filesystem::path& model = {}, std::vector<DataSource> data = {});

}  // namespace anybatch::engine
