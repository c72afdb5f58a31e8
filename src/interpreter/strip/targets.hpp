#pragma once

// The instruction sets that vector code is compiled for: AVX-512, AVX2 and the compiler's baseline on x86, NEON on Arm.
// Each further one would add as much again to the build. Include this before any Highway header.
#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_COMPILE_ONLY_STATIC
#endif
