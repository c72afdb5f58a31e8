#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "anybatch/listener.hpp"

namespace anybatch {

/// Formats that we cannot decode count too, so that such a picture is named and not passed over.
bool named_as_image(const std::filesystem::path& path);

/// A folder's images or, if it has none, its .npy and .npz files: at any depth, in the order of their names. Hidden
/// files and folders are left out, and a folder that several links lead to is read once. `listener` is told how many
/// files were skipped. Throws if none is left.
std::vector<std::string> files_in(const std::filesystem::path& folder, const Listener& listener = {});

}  // namespace anybatch
