#include "cuda/driver/compiler.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <vector>

#include "base/hash.hpp"
#include "cuda/driver/library.hpp"

namespace anybatch::cuda {
namespace {

namespace fs = std::filesystem;

struct Header {
  const char* name;
  const char* text;
};

const std::vector<Header>& headers() {
  static const std::vector<Header> all{
#include "kernel_sources.inc"
  };
  return all;
}

struct Nvrtc {
  void* library;
  std::pair<int, int> version;
  Entry<int(void**, const char*, const char*, int, const char* const*, const char* const*)> create{
      library, "nvrtcCreateProgram"};
  Entry<int(void**)> destroy{library, "nvrtcDestroyProgram"};
  Entry<int(void*, int, const char* const*)> compile{library, "nvrtcCompileProgram"};
  Entry<int(void*, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Entry<int(void*, char*)> log{library, "nvrtcGetProgramLog"};
  Entry<int(void*, std::size_t*)> cubin_size{library, "nvrtcGetCUBINSize"};
  Entry<int(void*, char*)> cubin{library, "nvrtcGetCUBIN"};
};

/// Where NVRTC may be: where the user says, in NVIDIA's Python packages beside ours, or where the system puts it.
std::vector<fs::path> nvrtc_folders() {
  std::vector<fs::path> folders;
  if (const char* chosen = std::getenv("ANYBATCH_NVRTC_DIR")) folders.emplace_back(chosen);
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&nvrtc_folders), &self);
  const fs::path packages = fs::path(self.dli_fname).parent_path() / "../..";
  folders.insert(folders.end(),
                 {packages / "nvidia/cuda_nvrtc/lib", packages / "nvidia/cu13/lib", "", "/usr/local/cuda/lib64"});
  return folders;
}

constexpr std::array<std::pair<int, const char*>, 3> nvrtc_files{
    {{13, "libnvrtc.so.13"}, {12, "libnvrtc.so.12"}, {11, "libnvrtc.so.11.2"}}};

Nvrtc open_nvrtc(int newest_major) {
  for (const fs::path& folder : nvrtc_folders()) {
    for (const auto& [major, file] : nvrtc_files) {
      void* library = major <= newest_major ? dlopen((folder / file).c_str(), RTLD_NOW) : nullptr;
      if (library == nullptr) continue;
      // NVRTC opens its builtins by bare name. Outside the system's folders that works only if they are already loaded.
      std::pair<int, int> version;
      Entry<int(int*, int*)>(library, "nvrtcVersion")(&version.first, &version.second);
      dlopen((folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, version.second)).c_str(), RTLD_NOW);
      return {library, version};
    }
  }
  throw Error(
      ErrorKind::device,
      fmt::format("kernels must be compiled for this GPU, but no NVRTC (libnvrtc.so) of CUDA {} or earlier was found",
                  newest_major),
      "pip install 'anybatch[cuda]', or set ANYBATCH_NVRTC_DIR to the folder that holds it, or use device 'cpu'");
}

}  // namespace

std::string Compiler::key_of(const std::string& source) const {
  static const std::uint64_t of_headers = [] {
    std::uint64_t hash = 0;
    for (const Header& header : headers()) hash = hash_of(header.text, hash);
    return hash;
  }();
  return fmt::format("sm{}{}-{:016x}{:016x}.cubin", architecture_, bounded_waits_ ? "-bounded" : "",
                     hash_of(source, of_headers), hash_of(source));
}

void Compiler::require_nvrtc() const {
  std::error_code unreadable;
  for (const fs::path& folder : nvrtc_folders()) {
    for (const auto& [major, file] : nvrtc_files) {
      if (!folder.empty() && major <= usable_major() && fs::exists(folder / file, unreadable)) return;
    }
  }
  open_nvrtc(usable_major());
}

Compiled Compiler::compile(const std::string& source) const {
  static const Nvrtc nvrtc = open_nvrtc(usable_major());
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  void* created = nullptr;
  const int status =
      nvrtc.create(&created, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data());
  ensure(status == 0, "NVRTC takes a program");
  const std::shared_ptr<void> program(created, [](void* owned) { nvrtc.destroy(&owned); });

  const std::string target = fmt::format("--gpu-architecture=sm_{}{}", architecture_, architecture_ == 90 ? "a" : "");
  std::vector<const char*> options{target.c_str(), "--std=c++17",        "--device-as-default-execution-space",
                                   "--fmad=false", "--ptxas-options=-v", "--diag-suppress=177,186,550"};
  // NVRTC's parser is serialized across threads, so a build on many cores is only as fast as the parsing.
  if (nvrtc.version >= std::pair(12, 4)) options.push_back("--minimal");
  if (nvrtc.version >= std::pair(12, 9)) options.push_back("--no-cache");  // The store is the cache.
  if (bounded_waits_) options.push_back("-DBOUNDED_WAITS");
  const bool failed = nvrtc.compile(program.get(), static_cast<int>(options.size()), options.data()) != 0;

  const auto read = [&](const auto& size_of_it, const auto& copy_it) {
    std::size_t size = 0;
    size_of_it(program.get(), &size);
    std::string bytes(size, '\0');
    copy_it(program.get(), bytes.data());
    return bytes;
  };
  const std::string log =
      read(nvrtc.log_size, nvrtc.log).c_str();  // NOLINT(readability-redundant-string-cstr): drops its NUL.
  if (failed) {
    throw Error(ErrorKind::device, fmt::format("NVRTC could not compile a kernel for sm_{}:\n{}", architecture_, log),
                "if this NVRTC is older than the GPU, install a newer one; else please report this");
  }
  return {read(nvrtc.cubin_size, nvrtc.cubin), log};
}

}  // namespace anybatch::cuda
