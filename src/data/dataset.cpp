#include "data/dataset.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/shape.hpp"
#include "data/arrays/array_file.hpp"
#include "data/convert.hpp"
#include "data/folder.hpp"
#include "data/formats.hpp"
#include "data/image_facts.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

using Part = Dataset::Part;
using Names = std::vector<std::string>;

std::string listed(const Names& names) { return fmt::format("'{}'", fmt::join(names, "', '")); }

/// A file's format is detected from its content. Its extension only keeps a damaged file from being read as raw
/// numbers.
FileKind intended_kind(const fs::path& path) {
  const FileKind kind = kind_of(path);
  if (kind != FileKind::other) return kind;
  if (named_as_image(path)) return FileKind::image;
  if (const std::string extension = extension_of(path); extension == ".npy" || extension == ".npz") {
    throw Error(ErrorKind::bad_file, fmt::format("'{}' does not begin as an {} file does", path.string(), extension),
                "if it holds raw numbers, name it .bin; if it is a Git LFS pointer, run `git lfs pull`");
  }
  return kind;
}

Part image_part(Names files, const InputSlot& slot, const std::optional<Preprocess>& preprocess,
                const Resampler& resampler) {
  if (!preprocess) {
    throw Error(ErrorKind::bad_option, "images need the preprocess option, which says how pixels become numbers",
                "give the one that the model was trained with, such as --preprocess imagenet or --preprocess yolo");
  }
  const int64_t size = std::ssize(files);
  const auto fill = [files = std::make_shared<const Names>(std::move(files)),
                     preprocessor = Preprocessor(*preprocess, slot.dtype, slot.sample),
                     resampler](int64_t first, std::span<Sample> samples, std::size_t index) {
    const auto decode = [&](int64_t i) -> Prepared {
      Sample& sample = samples[i];
      const std::string& file = (*files)[first + i];
      if (!sample.placement) sample.origin = file;
      try {
        const Image image = Image::read(file);
        if (!sample.placement) sample.placement = preprocessor.place(image);
        return preprocessor.prepare(image);
      } catch (const Error& error) {
        sample.failure = error;
        return Tensor();
      }
    };
    const std::vector<Tensor> tensors = resample_in_parallel(std::ssize(samples), decode, resampler);
    for (std::size_t i = 0; i < samples.size(); ++i) samples[i].tensors[index] = tensors[i];
  };
  return {Part::Kind::images, size, fill};
}

Tensor converted(const Tensor& tensor, const InputSlot& slot, const std::string& origin) {
  try {
    return convert_input(tensor, slot.dtype);
  } catch (const Error& error) {
    throw error.within(fmt::format("input '{}' from '{}'", slot.name, origin));
  }
}

Part batch_part(const StoredArray& array, int axis, const InputSlot& slot, const std::string& origin) {
  const auto fill = [=](int64_t first, std::span<Sample> samples, std::size_t index) {
    const Tensor batch = converted(array.read(axis, first, std::ssize(samples)), slot, origin);
    for (int64_t i = 0; i < std::ssize(samples); ++i) {
      samples[i].tensors[index] = sample_of(batch, axis, i);
      if (samples[i].origin.empty()) samples[i].origin = fmt::format("{}[{}]", origin, first + i);
    }
  };
  return {Part::Kind::batch, array.shape[axis], fill};
}

Part bare_part(const StoredArray& array, const InputSlot& slot, const std::string& origin) {
  const auto fill = [=](int64_t, std::span<Sample> samples, std::size_t index) {
    samples[0].tensors[index] = converted(array.read(), slot, origin);
    if (samples[0].origin.empty()) samples[0].origin = origin;
  };
  return {Part::Kind::bare, 1, fill};
}

Part array_part(const StoredArray& array, const InputSlot& slot, const std::string& origin) {
  if (slot.any_rank && *slot.batch_axis < std::ssize(array.shape))
    return batch_part(array, *slot.batch_axis, slot, origin);
  if (shape_fits(array.shape, slot.sample)) return bare_part(array, slot, origin);
  Shape batched = slot.sample;
  Names wanted;
  for (const int64_t size : slot.sample) wanted.push_back(size < 0 ? "?" : std::to_string(size));
  if (slot.batch_axis && !slot.any_rank) {
    batched.insert(batched.begin() + *slot.batch_axis, -1);
    wanted.insert(wanted.begin() + *slot.batch_axis, "batch");
    if (shape_fits(array.shape, batched)) return batch_part(array, *slot.batch_axis, slot, origin);
  }
  const std::string hint = layout_hint(array.shape, batched);
  throw Error(ErrorKind::bad_input,
              fmt::format("'{}' has shape {}, but the model takes [{}]", origin, to_string(array.shape),
                          fmt::join(wanted, ", ")),
              hint.empty() ? "`anybatch inspect` shows each input's shape and its batch_axis" : hint);
}

/// Samples back to back, in the input's type.
Part raw_part(const fs::path& path, const InputSlot& slot) {
  require_raw(path, slot.dtype);
  if (slot.any_rank || std::ranges::count(slot.sample, -1) > 0) {
    throw Error(ErrorKind::bad_input,
                fmt::format("the raw file '{}' does not tell the sizes that the model leaves free", path.string()),
                "save the data as .npy, which holds its shape");
  }
  StoredArray array = open_raw(path);
  const int64_t bytes = array.shape[0];
  const int64_t each = element_count(slot.sample) * static_cast<int64_t>(size_of(slot.dtype));
  if (bytes == 0 || each == 0 || bytes % each != 0) {
    throw Error(ErrorKind::bad_input,
                fmt::format("'{}' has {} bytes, which is no whole number of samples: one {} {} sample has {} bytes",
                            path.string(), bytes, name_of(slot.dtype), to_string(slot.sample), each),
                "a raw file has no header and holds the input's own type; an .npy can hold any");
  }
  array.dtype = slot.dtype;
  array.shape = slot.sample;
  array.shape.insert(array.shape.begin(), bytes / each);
  return batch_part(array, 0, slot, path);
}

int64_t samples_in(const std::vector<Part>& parts) { return parts.empty() ? 0 : parts.back().end(); }

/// Works out which input each source fills.
class Gatherer {
 public:
  Gatherer(const std::vector<InputSlot>& slots, const std::optional<Preprocess>& preprocess, const Listener& listener,
           const Resampler& resampler)
      : slots_(slots),
        preprocess_(preprocess),
        listener_(listener),
        resampler_(resampler),
        parts_(slots.size()),
        images_(slots.size()) {
    for (const InputSlot& slot : slots) names_.push_back(slot.name);
  }

  std::vector<std::vector<Part>> gather(const std::vector<DataSource>& sources) && {
    unclaimed_ = names_;
    for (const DataSource& source : sources) std::erase(unclaimed_, source.input);
    for (const DataSource& source : sources) {
      if (kind_of(source.path) != FileKind::folder) {
        add_file(source, intended_kind(source.path));
        continue;
      }
      for (const std::string& file : files_in(source.path, listener_)) {
        add_file({file, source.input}, named_as_image(file) ? FileKind::image : intended_kind(file));
      }
    }
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) close_images(slot);
    const bool has_images = std::ranges::any_of(parts_, [](const std::vector<Part>& parts) {
      return !parts.empty() && std::ranges::count(parts, Part::Kind::images, &Part::kind) == std::ssize(parts);
    });
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      if (!parts_[slot].empty() || (has_images && follows_from_image(slots_[slot]))) continue;
      throw Error(ErrorKind::bad_input, fmt::format("input '{}' is missing", names_[slot]),
                  fmt::format("give it as {}=FILE, or under that name in an .npz", names_[slot]));
    }
    return std::move(parts_);
  }

 private:
  std::size_t slot_for(const DataSource& source) const {
    if (source.input.empty() && unclaimed_.size() != 1) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("it is not clear which input '{}' is for: the model has {}", source.path.string(),
                              listed(names_)),
                  "give each file as NAME=FILE, or all in one .npz");
    }
    const auto found = std::ranges::find(names_, source.input.empty() ? unclaimed_[0] : source.input);
    if (found != names_.end()) return found - names_.begin();
    throw Error(ErrorKind::bad_input, fmt::format("the model has no input '{}'", source.input),
                fmt::format("its inputs are {}", listed(names_)));
  }

  std::size_t slot_for_image(const DataSource& source) const {
    Names open = unclaimed_;
    for (const InputSlot& slot : slots_) {
      if (follows_from_image(slot)) std::erase(open, slot.name);
    }
    return slot_for(source.input.empty() && open.size() == 1 ? DataSource{source.path, open[0]} : source);
  }

  void add_file(const DataSource& source, FileKind kind) {
    if (kind == FileKind::npz) return add_archive(source);
    if (kind == FileKind::image) return images_[slot_for_image(source)].push_back(source.path);
    const std::size_t slot = slot_for(source);
    close_images(slot);
    add(slot, [&](const InputSlot& input) {
      return kind == FileKind::npy ? array_part(open_npy(source.path), input, source.path)
                                   : raw_part(source.path, input);
    });
  }

  void add_archive(const DataSource& source) {
    const std::map<std::string, StoredArray> arrays = open_npz(source.path, unpacked_);
    const Names wanted = source.input.empty() ? unclaimed_ : Names{names_[slot_for(source)]};
    Names unused;
    for (const auto& [name, array] : arrays) {
      // numpy.savez calls an array that was given no name arr_0.
      const bool nameless = wanted.size() == 1 && arrays.size() == 1 && (name == "arr_0" || !source.input.empty());
      if (!nameless && std::ranges::count(wanted, name) == 0) {
        unused.push_back(name);
        continue;
      }
      const std::size_t slot = slot_for({source.path, nameless ? wanted[0] : name});
      close_images(slot);
      add(slot, [&, &stored = array](const InputSlot& input) { return array_part(stored, input, source.path); });
    }
    if (unused.size() == arrays.size()) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("'{}' holds {}, but the model takes {}", source.path.string(),
                              unused.empty() ? "no arrays" : listed(unused), listed(names_)),
                  "name the arrays as the inputs; one with a single array can also be given as NAME=FILE");
    }
    if (!unused.empty() && warned_of_.insert(unused).second) {
      listener_.warning(fmt::format("'{}': no input takes {}", source.path.string(), listed(unused)));
    }
  }

  /// Images that follow each other make one part, so that they are decoded in parallel.
  void close_images(std::size_t slot) {
    if (images_[slot].empty()) return;
    add(slot, [&](const InputSlot& input) {
      return image_part(std::exchange(images_[slot], {}), input, preprocess_, resampler_);
    });
  }

  void add(std::size_t slot, const std::function<Part(const InputSlot&)>& make) {
    try {
      Part part = make(slots_[slot]);
      part.first = samples_in(parts_[slot]);
      parts_[slot].push_back(std::move(part));
    } catch (const Error& error) {
      throw error.within(fmt::format("input '{}'", names_[slot]));
    }
  }

  const std::vector<InputSlot>& slots_;
  const std::optional<Preprocess>& preprocess_;
  const Listener& listener_;
  const Resampler& resampler_;
  Names names_;
  Names unclaimed_;  ///< The inputs that no source names.
  std::vector<std::vector<Part>> parts_;
  std::vector<Names> images_;
  std::shared_ptr<const OpenFile> unpacked_;
  std::set<Names> warned_of_;
};

Tensor only_tensor(const std::vector<Part>& parts) {
  Sample sample{.tensors = {Tensor()}};
  parts[0].fill(0, {&sample, 1}, 0);
  if (sample.failure) throw Error(*sample.failure);
  return sample.tensors[0];
}

}  // namespace

std::vector<DataSource> parse_sources(const std::vector<std::string>& arguments) {
  std::vector<DataSource> sources;
  for (const std::string& argument : arguments) {
    std::error_code absent;
    const std::size_t equals = argument.find('=');
    if (equals == std::string::npos || fs::exists(argument, absent)) {
      sources.push_back({argument, {}});
    } else {
      sources.push_back({argument.substr(equals + 1), argument.substr(0, equals)});
    }
  }
  return sources;
}

std::vector<std::string> files_of(const std::vector<DataSource>& sources) {
  Names files;
  for (const DataSource& source : sources) {
    std::error_code absent;
    const Names more = fs::is_directory(source.path, absent) ? files_in(source.path) : Names{source.path};
    files.insert(files.end(), more.begin(), more.end());
  }
  return files;
}

Dataset::Dataset(const std::vector<DataSource>& sources, std::vector<InputSlot> slots,
                 const std::optional<Preprocess>& preprocess, const Listener& listener, const Resampler& resampler)
    : slots_(std::move(slots)), parts_(Gatherer(slots_, preprocess, listener, resampler).gather(sources)) {
  blank_.tensors.resize(slots_.size());
  from_folder_ = std::ranges::any_of(sources, [](const DataSource& source) { return fs::is_directory(source.path); });
  const InputSlot* counted = nullptr;
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (parts_[slot].empty()) continue;  // It follows from the images.
    const int64_t count = samples_in(parts_[slot]);
    const std::string& name = slots_[slot].name;
    if (!slots_[slot].batch_axis) {
      if (count == 1) {
        blank_.tensors[slot] = only_tensor(parts_[slot]);
        continue;
      }
      throw Error(ErrorKind::bad_input,
                  fmt::format("input '{}' is shared by all samples, but was given {} times", name, count),
                  "give it once, or give it a batch_axis");
    }
    if (counted != nullptr && count != size_) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("the inputs disagree on the batch: '{}' has {} samples and '{}' has {}", counted->name,
                              size_, name, count),
                  "give each the same number, or set batch_axis to none for one that all samples share");
    }
    counted = &slots_[slot];
    size_ = count;
  }
}

bool Dataset::bare() const {
  if (has_images()) return false;
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot].batch_axis && parts_[slot][0].kind != Part::Kind::bare) return false;
  }
  return size_ == 1;
}

bool Dataset::uniform() const {
  return !has_images() && std::ranges::all_of(parts_, [](const std::vector<Part>& parts) { return parts.size() == 1; });
}

bool Dataset::has_images() const {
  return std::ranges::any_of(parts_, [](const std::vector<Part>& parts) {
    return std::ranges::count(parts, Part::Kind::images, &Part::kind) > 0;
  });
}

std::vector<Sample> Dataset::try_read(int64_t first, int64_t count) const {
  const int64_t last = std::clamp(size_, first, first + count);
  std::vector<Sample> samples(last - first, blank_);
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot].batch_axis) continue;
    const std::vector<Part>& parts = parts_[slot];
    auto part = std::ranges::upper_bound(parts, first, {}, &Part::end);
    for (; part != parts.end() && part->first < last; ++part) {
      const int64_t begin = std::max(first, part->first);
      const int64_t end = std::min(last, part->end());
      if (begin < end) part->fill(begin - part->first, std::span(samples).subspan(begin - first, end - begin), slot);
    }
  }
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    for (Sample& sample : samples) {
      if (parts_[slot].empty() && sample.placement)
        sample.tensors[slot] = fact_of_image(slots_[slot], *sample.placement);
    }
  }
  return samples;
}

std::vector<Sample> Dataset::read(int64_t first, int64_t count) const {
  std::vector<Sample> samples = try_read(first, count);
  for (const Sample& sample : samples) {
    if (sample.failure) throw Error(*sample.failure);
  }
  return samples;
}

}  // namespace anybatch
