#include "cuda/driver/compiler.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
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
  Entry<int(void*, std::size_t*)> ptx_size{library, "nvrtcGetPTXSize"};
  Entry<int(void*, char*)> ptx{library, "nvrtcGetPTX"};

  /// The newest architecture that it knows, up to `wanted`; or `wanted` if all are newer, for it to complain.
  int nearest_architecture(int wanted) const {
    int count = 0;
    Entry<int(int*)>(library, "nvrtcGetNumSupportedArchs")(&count);
    std::vector<int> known(count);
    Entry<int(int*)>(library, "nvrtcGetSupportedArchs")(known.data());
    std::erase_if(known, [&](int architecture) { return architecture > wanted; });
    return known.empty() ? wanted : std::ranges::max(known);
  }
};

/// Where NVRTC may be: where the user says, in NVIDIA's Python packages beside ours, in the active conda environment,
/// among the system's libraries, or where the toolkit and JetPack put it.
std::vector<fs::path> nvrtc_folders() {
  std::vector<fs::path> folders;
  if (const char* chosen = std::getenv("ANYBATCH_NVRTC_DIR")) folders.emplace_back(chosen);
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&nvrtc_folders), &self);
  const fs::path packages = fs::path(self.dli_fname).parent_path() / "../..";
  folders.insert(folders.end(), {packages / "nvidia/cuda_nvrtc/lib", packages / "nvidia/cu13/lib"});
  if (const char* conda = std::getenv("CONDA_PREFIX")) folders.push_back(fs::path(conda) / "lib");
  folders.insert(folders.end(), {"", "/usr/local/cuda/lib64"});
  return folders;
}

constexpr int oldest_major = 11;
constexpr std::array<std::pair<int, const char*>, 3> nvrtc_files{
    {{13, "libnvrtc.so.13"}, {12, "libnvrtc.so.12"}, {11, "libnvrtc.so.11.2"}}};

bool is_among(int major, std::pair<int, int> majors) { return majors.first <= major && major <= majors.second; }

Nvrtc open_nvrtc(std::pair<int, int> majors) {
  for (const fs::path& folder : nvrtc_folders()) {
    for (const auto& [major, file] : nvrtc_files) {
      void* library = is_among(major, majors) ? dlopen((folder / file).c_str(), RTLD_NOW) : nullptr;
      if (library == nullptr) continue;
      // NVRTC opens its builtins by bare name. Outside the system's folders that works only if they are already loaded.
      std::pair<int, int> version;
      Entry<int(int*, int*)>(library, "nvrtcVersion")(&version.first, &version.second);
      dlopen((folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, version.second)).c_str(), RTLD_NOW);
      return {library, version};
    }
  }
  const auto [oldest, newest] = majors;
  throw Error(
      ErrorKind::device,
      fmt::format("kernels must be compiled for this GPU, but no NVRTC (libnvrtc.so) of CUDA {} or earlier{} was found",
                  newest, oldest > oldest_major ? fmt::format(", and at least {},", oldest) : ""),
      fmt::format("pip install {}, or set ANYBATCH_NVRTC_DIR to the folder that holds it, or use device 'cpu'",
                  newest == oldest_major ? "nvidia-cuda-nvrtc-cu11 (on a Jetson, apt install cuda-nvrtc-11-4)"
                                         : "'anybatch[cuda]'"));
}

/// Never closed. GPUs of different ages in one process may each need their own.
const Nvrtc& nvrtc_among(std::pair<int, int> majors) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, Nvrtc> opened;
  const std::lock_guard lock(mutex);
  if (!opened.contains(majors)) opened.emplace(majors, open_nvrtc(majors));
  return opened.at(majors);
}

}  // namespace

// CUDA 13 compiles for nothing before Turing. CUDA 11 has no wgmma, and its PTX for Ampere would not wait for the
// kernel before where launches overlap.
Compiler::Compiler(int architecture, int newest_major, bool bounded_waits, std::optional<int> imitated)
    : architecture_(architecture),
      majors_(architecture >= 90 ? 12 : oldest_major, architecture < 75 ? std::min(newest_major, 12) : newest_major),
      bounded_waits_(bounded_waits) {
  if (imitated && *imitated < architecture)
    preamble_ = fmt::format("#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {}0\n", *imitated);
}

std::string Compiler::key_of(const std::string& source) const {
  static const std::uint64_t of_headers = [] {
    std::uint64_t hash = 0;
    for (const Header& header : headers()) hash = hash_of(header.text, hash);
    return hash;
  }();
  return fmt::format("sm{}{}-{:016x}{:016x}.cubin", architecture_, bounded_waits_ ? "-bounded" : "",
                     hash_of(preamble_ + source, of_headers), hash_of(source));
}

void Compiler::require_nvrtc() const {
  std::error_code unreadable;
  for (const fs::path& folder : nvrtc_folders()) {
    for (const auto& [major, file] : nvrtc_files) {
      if (!folder.empty() && is_among(major, majors_) && fs::exists(folder / file, unreadable)) return;
    }
  }
  nvrtc_among(majors_);
}

Compiled Compiler::compile(const std::string& source) const {
  const Nvrtc& nvrtc = nvrtc_among(majors_);
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  void* created = nullptr;
  const int status = nvrtc.create(&created, (preamble_ + source).c_str(), "kernel.cu", static_cast<int>(names.size()),
                                  texts.data(), names.data());
  ensure(status == 0, "NVRTC takes a program");
  const std::shared_ptr<void> program(created, [&](void* owned) { nvrtc.destroy(&owned); });

  const int nearest = nvrtc.nearest_architecture(architecture_);
  const bool gives_ptx = nearest != architecture_;
  const std::string target =
      fmt::format("--gpu-architecture={}_{}{}", gives_ptx ? "compute" : "sm", nearest, architecture_ == 90 ? "a" : "");
  std::vector<const char*> options{target.c_str(), "--std=c++17", "--device-as-default-execution-space",
                                   "--fmad=false"};
  // These only change the log, and an early NVRTC 11 refuses them.
  if (nvrtc.version >= std::pair(11, 7))
    options.insert(options.end(), {"--ptxas-options=-v", "--diag-suppress=177,186,550"});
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
                fmt::format("please report this, for NVRTC {}.{}", nvrtc.version.first, nvrtc.version.second));
  }
  return {gives_ptx ? read(nvrtc.ptx_size, nvrtc.ptx) : read(nvrtc.cubin_size, nvrtc.cubin), log};
}

}  // namespace anybatch::cuda
