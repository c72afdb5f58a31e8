// Files of samples: .npy, .npz, raw numbers and images.
#include "data/arrays/array_file.hpp"
#include "data/dataset.hpp"
#include "harness.hpp"

namespace anybatch::fuzz {

void try_input(std::string_view input) {
  const std::filesystem::path file = file_holding(input);
  const std::vector<InputSlot> slots = {{"x", DType::f32, {3, 4, 4}},
                                        {"x", DType::i32, {-1, -1}, 1},
                                        {"x", DType::f16, {}, 0, true},
                                        {"x", DType::u8, {-1}, std::nullopt}};
  for (const InputSlot& slot : slots) {
    may_refuse([&] {
      const Dataset dataset({{file}}, {slot}, parse_preprocess("letterbox"), silence());
      dataset.read(0, 2);
      dataset.read(std::max<int64_t>(dataset.size() - 1, 0), 5);
    });
  }
  if (kind_of(file) == FileKind::npy) open_npy(file).read();
  for (const auto& [name, array] : open_npz(file)) array.read();
}

}  // namespace anybatch::fuzz
