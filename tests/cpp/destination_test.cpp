// Outputs in the caller's own memory, on the host and on a GPU.
#include <gtest/gtest.h>

#include <algorithm>

#include "anybatch/engine.hpp"
#include "cuda/driver/driver.hpp"
#include "diagnostics/measure.hpp"
#include "sample_graphs.hpp"

namespace anybatch {
namespace {

constexpr float untouched = -123;

Engine engine_of(const std::string& model, const std::string& device) {
  return Engine::build(std::filesystem::path(ANYBATCH_SOURCE_DIR) / "tests/fuzz/inputs/model" / model, {device});
}

std::string refusal_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.message();
  }
  return "";
}

class Destinations : public testing::Test {
 protected:
  Tensor x = samples::random_tensor(DType::f32, {5, 3, 9, 7}, 0);
  Inputs inputs{{"x", TensorView(x)}};
};

TEST_F(Destinations, AnOutputFillsItsBufferAndNoMore) {
  const Engine engine = engine_of("small-network", "cpu");
  const auto [name, expected] = *engine.run(x).begin();
  std::vector<float> memory(expected.size() + 2, untouched);
  const std::span buffer = std::span(memory).subspan(1, expected.size());
  const Outputs outputs = engine.run_into(inputs, {{{name, buffer}}});
  EXPECT_EQ(outputs.at(name).values<float>().data(), buffer.data());
  EXPECT_EQ(outputs.at(name).shape(), expected.shape());
  EXPECT_TRUE(std::ranges::equal(buffer, expected.values<float>()));
  EXPECT_EQ(memory.front(), untouched);
  EXPECT_EQ(memory.back(), untouched);
}

TEST_F(Destinations, ABufferThatDoesNotFitIsRefusedUnwritten) {
  const Engine engine = engine_of("small-network", "cpu");
  const std::string name = engine.outputs().front().name;
  const int64_t size = engine.run(x).at(name).size();
  std::vector<float> memory(size + 1, untouched);
  std::vector<int> integers(size);
  const auto refusal = [&](const std::string& output, const OutputBuffer& buffer) {
    return refusal_of([&] { engine.run_into(inputs, {{{output, buffer}}}); });
  };
  EXPECT_NE(refusal(name, std::span(memory)).find("its buffer holds"), std::string::npos);
  EXPECT_NE(refusal(name, std::span(memory).first(size / 5)).find("its buffer holds"), std::string::npos);
  EXPECT_NE(refusal(name, std::span(integers)).find("int32"), std::string::npos);
  EXPECT_NE(refusal("other", std::span(memory)).find("no output 'other'"), std::string::npos);
  EXPECT_NE(refusal(name, x.mutable_values<float>().first(size)).find("overlaps"), std::string::npos);
  EXPECT_NE(refusal(name, {std::span(memory), Memory::gpu}).find("on a GPU"), std::string::npos);
  EXPECT_EQ(std::ranges::count(memory, untouched), size + 1);
}

TEST_F(Destinations, OutputsOfHostStepsReachTheirBuffers) {
  const Engine engine = engine_of("host-steps", "cpu");
  const std::map<std::string, Tensor> given = engine::example_inputs(engine, 3);
  const Inputs examples(given.begin(), given.end());
  const Outputs expected = engine.run(examples);
  for (const auto& [name, tensor] : expected) {
    if (tensor.dtype() != DType::f32) continue;
    std::vector<float> memory(tensor.size() + (expected.contains(name + ".shape") ? 9 : 0));
    engine.run_into(examples, {{{name, std::span(memory)}}});
    EXPECT_TRUE(std::ranges::equal(std::span(memory).first(tensor.size()), tensor.values<float>())) << name;
  }
}

TEST_F(Destinations, ARunOnTheCallersStreamWritesOnlyItsBufferOnGpu) {
  if (const std::string absent = refusal_of([] { cuda::Device(0); }); !absent.empty()) GTEST_SKIP() << absent;
  const Engine engine = engine_of("small-network", "cuda");
  const auto [name, expected] = *engine.run(x).begin();
  const cuda::Device device(0);
  const cuda::Handle current = device.make_current();
  const cuda::Stream stream(device, nullptr);
  const cuda::DeviceMemory input(device, x.bytes());
  const Inputs on_gpu{{"x", TensorView(x.dtype(), x.shape(), input.bytes(), Memory::gpu)}};
  for (const int64_t margin : {64, 1}) {  // Aligned, and so written in place, and not.
    std::vector<float> memory(expected.size() + 2 * margin, untouched);
    const cuda::DeviceMemory output(device, std::as_bytes(std::span(memory)));
    auto* const first = const_cast<float*>(reinterpret_cast<const float*>(output.bytes().data())) + margin;
    engine.run_into(on_gpu, {{{name, {std::span(first, expected.size()), Memory::gpu}}}, Memory::gpu, nullptr});
    stream.copy(cuda::address_of(memory.data()), output.address(), output.size());
    stream.wait();
    EXPECT_TRUE(std::ranges::equal(std::span(memory).subspan(margin, expected.size()), expected.values<float>()));
    EXPECT_EQ(std::ranges::count(memory, untouched), 2 * margin);
  }
  const TensorView mislabelled(x.dtype(), x.shape(), x.bytes(), Memory::gpu);
  EXPECT_NE(refusal_of([&] { engine.run(mislabelled); }).find("but are not"), std::string::npos);
}

}  // namespace
}  // namespace anybatch
