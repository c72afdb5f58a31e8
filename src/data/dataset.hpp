#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "anybatch/error.hpp"
#include "anybatch/listener.hpp"
#include "anybatch/tensor.hpp"
#include "data/images/resize.hpp"

namespace anybatch {

/// One input of a model, as files must fill it.
struct InputSlot {
  std::string name;
  DType dtype = DType::f32;
  Shape sample;  ///< Without the batch axis; -1 for a free size.
  /// Where an array of many samples has its batch axis (0 for `new`). Unset for an input that all samples share.
  std::optional<int> batch_axis = 0;
  bool any_rank = false;  ///< The model does not declare even the rank, so `sample` says nothing.
};

/// A folder of images, an image, or an .npy, .npz or raw file.
struct DataSource {
  std::filesystem::path path;
  std::string input;  ///< Which input it fills. If empty: an .npz's own names, else the only input that is left.
};

/// From PATH or NAME=PATH. A file whose name has a '=' in it is taken for the file.
std::vector<DataSource> parse_sources(const std::vector<std::string>& arguments);
/// Each file that a Dataset of these sources reads.
std::vector<std::string> files_of(const std::vector<DataSource>& sources);

struct Sample {
  std::vector<Tensor>
      tensors;         ///< One for each slot, in its type and without a batch axis. A shared input comes whole.
  std::string origin;  ///< Such as "photos/cat.jpg" or "batch.npy[3]".
  std::optional<Placement> placement;  ///< Of the first image among the tensors.
  std::optional<Error> failure;        ///< Why an image could not be read; `tensors` is then incomplete.
};

/// The samples in a user's files, read on demand and as often as wanted, so that memory does not grow with their
/// number. Several sources for one input follow each other. Folders are searched in depth, in the order of names.
class Dataset {
 public:
  /// Throws if the sources do not fit the slots, or hold images while `preprocess` is unset. `listener` is told how
  /// many files of a folder were skipped for not being images.
  Dataset(const std::vector<DataSource>& sources, std::vector<InputSlot> slots,
          const std::optional<Preprocess>& preprocess, const Listener& listener = {},
          const Resampler& resampler = resample);

  std::int64_t size() const { return size_; }
  /// Whether the files hold one sample as arrays with no batch axis.
  bool bare() const;
  /// Whether each input comes from one array, so that all samples have one size.
  bool uniform() const;
  /// Whether results need file names beside them: the samples are images, or come from a folder or several files.
  bool needs_names() const { return from_folder_ || !uniform(); }
  const std::vector<InputSlot>& slots() const { return slots_; }

  /// Samples [first, first + count), cut off at the end; images are decoded in parallel. Throws on an unreadable image.
  std::vector<Sample> read(std::int64_t first, std::int64_t count) const;
  /// The same, but an unreadable image gives a sample with a `failure`.
  std::vector<Sample> try_read(std::int64_t first, std::int64_t count) const;

  /// The tensor of an input that all samples share.
  const Tensor& shared(std::size_t slot) const { return blank_.tensors[slot]; }

  /// The samples that one source gives one input.
  struct Part {
    enum class Kind : std::uint8_t { batch, bare, images };
    Kind kind = Kind::batch;
    std::int64_t size = 0;
    /// Fills in input `slot` of `samples`, from the part's sample `first` on.
    std::function<void(std::int64_t first, std::span<Sample> samples, std::size_t slot)> fill;
    std::int64_t first = 0;  ///< Among all the samples of the input.

    std::int64_t end() const { return first + size; }
  };

 private:
  bool has_images() const;

  std::vector<InputSlot> slots_;
  std::vector<std::vector<Part>> parts_;  ///< By slot.
  Sample blank_;                          ///< Holds only the shared inputs.
  std::int64_t size_ = 1;
  bool from_folder_ = false;
};

}  // namespace anybatch
