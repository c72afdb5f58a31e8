#include <algorithm>
#include <numeric>
#include <set>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"

namespace anybatch::cuda {
namespace {

/// The channels of 16 bits that one row of ldmatrix holds, and the columns of one mma.sync.
constexpr int64_t piece = 8;
/// 144 registers of each thread, which is a 3x3 filter in groups of 32.
constexpr int64_t most_weights_of_a_group = int64_t{9} * 32 * 32;
constexpr int64_t most_filters = 64;
/// A slab fills a cache line of each pixel if it can.
constexpr int64_t channels_of_a_slab = 64;
constexpr int64_t fewest_warps = 4;
constexpr int64_t widest_tile = 32;
constexpr int64_t most_shared_bytes = int64_t{72} * 1024;

struct Tile {
  int64_t images;
  int64_t height;
  int64_t width;

  int64_t pixels() const { return images * height * width; }
  auto operator<=>(const Tile&) const = default;
};

/// Every layer that is taken has room for it.
constexpr Tile smallest_tile{1, 4, 8};

struct Groups {
  explicit Groups(const kernel::Conv& conv)
      : count(conv.geometry.groups), channels(conv.weights.shape()[3]), filters(conv.weights.shape()[0] / count) {
    slab = std::clamp<int64_t>(channels_of_a_slab / channels, 1, 2 * fewest_warps);
    while (count % slab != 0) --slab;
  }

  /// An odd number of pieces, so that neighbouring pixels fall on different banks.
  int64_t pixel_bytes() const { return (slab * channels / piece | 1) * 16; }
  /// How many neighbouring columns a thread finishes at once.
  int64_t lanes() const { return std::gcd(filters / 4, piece); }

  int64_t count;
  int64_t channels;
  int64_t filters;
  int64_t slab;
};

int64_t halo_bytes(const kernel::Conv& conv, const Tile& tile) {
  const auto reach = [&](int axis, int64_t results) {
    return (results - 1) * conv.geometry.stride.at(axis) +
           (conv.weights.shape()[axis + 1] - 1) * conv.geometry.dilation.at(axis) + 1;
  };
  return tile.images * reach(0, tile.height) * reach(1, tile.width) * Groups(conv).pixel_bytes();
}

/// Tiles of a few sizes that divide the result as evenly as they can.
std::set<Tile> tiles_of(const kernel::Conv& conv) {
  const int64_t height = example_of(conv.result[1]);
  const int64_t width = example_of(conv.result[2]);
  const auto even_part = [](Size whole, int64_t most) {
    return whole.is_free() ? most : ceil_div(whole.number(), ceil_div(whole.number(), most));
  };
  std::set<Tile> tiles;
  for (const int64_t pixels : {16, 32, 64, 128, 256}) {
    Tile tile{1, 1,
              even_part(conv.result[2], identical(conv.result[1], 1) ? pixels : std::min(widest_tile, pixels / 4))};
    tile.height = even_part(conv.result[1], pixels / tile.width);
    if (tile.height == height && tile.width == width) tile.images = pixels / tile.pixels();
    tiles.insert(halo_bytes(conv, tile) <= most_shared_bytes ? tile : smallest_tile);
  }
  return tiles;
}

/// A matrix whose rows and columns are in the order in which the lanes of mma.sync hold its B operand.
Tensor packed_weights(const kernel::Conv& conv, DType element) {
  const Groups groups(conv);
  const int64_t lanes = groups.lanes();
  std::vector<int64_t> filters;
  for (int64_t row = 0; row < groups.count * groups.filters; ++row) {
    const int64_t place = row % groups.filters / piece * 2 + row % 2;  // Among the sums of thread row % 8 / 2.
    filters.push_back(row - row % groups.filters + (place / lanes * 4 + row % piece / 2) * lanes + place % lanes);
  }
  std::vector<int64_t> source = padded_sequence(depth_of(conv), 2 * piece);
  for (int64_t i = 0; i < std::ssize(source); ++i) {
    const int64_t k = i / 16 * 16 + i % 16 / 4 * 2 + i % 4 / 2 * piece + i % 2;
    source[i] = k < depth_of(conv) ? k : -1;
  }
  return pack_weights(weights_of(conv), element, filters, source);
}

}  // namespace

std::string_view obstacle_to_small_groups(const kernel::Conv& conv, const Setting& setting) {
  const Groups groups(conv);
  const DType element = element_type(conv, setting.plan);
  if (setting.gpu.tier < Tier::mma) return "it needs Ampere or a later GPU";
  if (groups.count == 1 || is_pointwise(conv)) return "it takes groups of filters with a window";
  if (!is_half(element) || setting.plan.buffers[conv.input.buffer].dtype != element) return "it takes 16-bit operands";
  if (common_alignment({groups.channels, groups.filters, conv.input.first, conv.input.pitch}, piece) < piece)
    return "a group's channels and filters must be multiples of 8";
  if (groups.filters > most_filters || round_up(depth_of(conv), 2 * piece) * groups.filters > most_weights_of_a_group)
    return "a group's weights do not fit a warp's registers";
  return halo_bytes(conv, smallest_tile) <= most_shared_bytes ? "" : "the window is too large for shared memory";
}

std::optional<Candidates> small_groups(const kernel::Conv& conv, const Setting& setting) {
  if (!obstacle_to_small_groups(conv, setting).empty()) return std::nullopt;
  const Groups groups(conv);
  const DType element = element_type(conv, setting.plan);
  Candidates candidates{.weights = [&conv, element] { return packed_weights(conv, element); }};
  for (const Tile& tile : tiles_of(conv)) {
    const int64_t shares = std::min(ceil_div(fewest_warps, groups.slab), ceil_div(tile.pixels(), 16));
    Printer out(setting);
    print_filter(out, conv);
    print_extent(out, conv, false);
    out.constants({{"groups", groups.count},
                   {"channels", groups.channels},
                   {"filters", groups.filters},
                   {"slab", groups.slab},
                   {"shares", shares},
                   {"lanes", groups.lanes()},
                   {"pitch", conv.input.pitch},
                   {"pixel_bytes", groups.pixel_bytes()},
                   {"tile_images", tile.images},
                   {"tile_height", tile.height},
                   {"tile_width", tile.width}});
    out.line("INLINE const {}* image_of(const Frame& f) {{ return {} + {}; }}", stored_name(element),
             out.pointer(conv.input.buffer), conv.input.first);
    print_epilogue(out, conv.epilogue, conv_layout(out, conv, groups.filters), element);
    out.include("small_groups.cuh");

    const auto blocks = [=, result = conv.result](const Arguments& at) {
      return ceil_div(at.total(result[0]), tile.images) * ceil_div(at.size(result[1]), tile.height) *
             ceil_div(at.size(result[2]), tile.width) * groups.count / groups.slab;
    };
    Variant& variant = candidates.variants.emplace_back(out.finish(
        fmt::format("small groups {}x{}x{}", tile.images, tile.height, tile.width), [=](const Arguments& at) {
          return Launch{blocks(at), 32 * groups.slab * shares};
        }));
    variant.shared_bytes = halo_bytes(conv, tile);
    // An SM is bound by its shared memory and L1: a cycle for every 32 bytes of weights, and every 128 of pixels.
    const int64_t depth = depth_of(conv);
    const int64_t cycles = variant.shared_bytes / 32 +
                           groups.slab * depth * (shares * groups.filters / 16 + ceil_div(tile.pixels(), 16) / 2);
    variant.cost = [=, sms = setting.gpu.sm_count](int64_t batch) {
      return launch_cycles +
             static_cast<double>(ceil_div(blocks({.head = {.batch = static_cast<int>(batch)}}), sms) * cycles);
    };
  }
  return candidates;
}

}  // namespace anybatch::cuda
