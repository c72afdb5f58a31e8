#include "cuda/tune/shortlist.hpp"

#include <gmock/gmock.h>

namespace anybatch::cuda {
namespace {

using testing::ElementsAre;

Candidates costing(const std::vector<double>& per_sample, std::size_t kernels = 1) {
  Candidates candidates{.kernels = kernels, .doubt = {3, 1.5}};
  for (const double cost : per_sample)
    candidates.variants.emplace_back().cost = [cost](int64_t batch) { return cost * static_cast<double>(batch); };
  return candidates;
}

TEST(Shortlists, EndAtTheMarginOrAtTheLastPlace) {
  const std::vector<std::vector<Candidates>> by_kernel{{costing({160, 100, 140})}, {costing({13, 12, 11, 10})}};
  const Shortlists lists = shortlists(by_kernel, 4);
  EXPECT_THAT(lists.at(&by_kernel[0].front()), ElementsAre(1, 2));
  EXPECT_THAT(lists.at(&by_kernel[1].front()), ElementsAre(3, 2, 1));
}

TEST(Shortlists, LeaveOutAJointThatIsFarSlowerThanItsParts) {
  const std::vector<std::vector<Candidates>> by_kernel{{costing({100, 110}), costing({500, 510}, 2)}, {costing({100})}};
  const Shortlists lists = shortlists(by_kernel, 1);
  EXPECT_THAT(lists.at(&by_kernel[0].front()), ElementsAre(0, 1));
  EXPECT_THAT(lists.at(&by_kernel[0].back()), ElementsAre());
}

TEST(Shortlists, KeepOneVariantOfEachPartThatAJointOutruns) {
  const std::vector<std::vector<Candidates>> by_kernel{{costing({110, 100}), costing({120, 130}, 2)},
                                                       {costing({100, 101})}};
  const Shortlists lists = shortlists(by_kernel, 1);
  EXPECT_THAT(lists.at(&by_kernel[0].front()), ElementsAre(1));
  EXPECT_THAT(lists.at(&by_kernel[0].back()), ElementsAre(0, 1));
  EXPECT_THAT(lists.at(&by_kernel[1].front()), ElementsAre(0));
}

}  // namespace
}  // namespace anybatch::cuda
