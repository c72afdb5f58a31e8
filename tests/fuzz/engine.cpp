// Engine files, as they are and then with the size and the checksum that a forger would give them.
#include <cstring>

#include "base/hash.hpp"
#include "harness.hpp"

namespace anybatch::fuzz {

void try_input(std::string_view input) {
  std::string file(input);
  const auto load = [&] { return Engine::load(std::as_bytes(std::span(file)), confined(), silence()); };
  may_refuse(load);
  if (file.size() < 40) return;
  const std::uint64_t size = file.size();
  std::memcpy(&file[24], &size, sizeof(size));
  const std::uint64_t checksum = hash_of(std::string_view(file).substr(24));
  std::memcpy(&file[16], &checksum, sizeof(checksum));
  const Engine engine = load();
  // A forged verdict on batching may break the batch rule, as any other lie in the file may change the results.
  may_refuse([&] { run_examples(engine); });
  run_image(engine);
}

}  // namespace anybatch::fuzz
