#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "anybatch/anybatch.hpp"

// What the fuzzers share. An input may give a result or a refusal; any other outcome is a fault.
namespace anybatch::fuzz {

/// Each fuzzer defines this. It may throw a refusal.
void try_input(std::string_view input);

/// Runs `work` and swallows a refusal, but not an internal error.
void may_refuse(const std::function<void()>& work);

const Listener& silence();
/// `options` on one thread of the CPU with little memory, so that an input always does the same and soon ends.
Options confined(Options options = {});
/// A convolutional network with the input `x`, float32 [N, 3, H, W].
std::span<const std::byte> small_model();

void run_examples(const Engine& engine);
void run_image(const Engine& engine);
/// Runs the engine on made-up samples. It is a fault if it breaks the batch rule or cannot load what it saves.
void exercise(const Engine& engine);

/// The path of a file in memory, which holds `content` until the next call.
std::filesystem::path file_holding(std::string_view content);

}  // namespace anybatch::fuzz
