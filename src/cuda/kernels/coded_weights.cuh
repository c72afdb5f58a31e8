// A GEMM's B operand for weights of a few bits, whose codes travel to registers and are widened there.
// generate/tiled/coded_weights.cpp packs them and prints the constants.
#pragma once

#include "tiled_operands.cuh"

/// The values of 4-bit codes that are no integers, and of scales that are codes themselves.
struct CodeTables {
  f32 values[16];
  f32 scales[256];
};

/// `count` adjacent weights of a filter, from one block. Nothing is converted before it is used, which would be to wait
/// for its load.
template <int count>
struct Codes {
  static constexpr int bytes = count * code_bits / 8;
  using Word = decltype(words_of < bytes < 4 ? bytes : 4 > ());

  Pack<Word, bytes / sizeof(Word)> words;
  Scale stored_scale;
  Zero stored_zero;
  const CodeTables* tables;

  INLINE f32 scale() const {
    if constexpr (sizeof(Scale) == 1) {
      return tables->scales[u8(widen(stored_scale))];
    } else {
      return widen(stored_scale);
    }
  }
  INLINE f32 zero() const { return has_zeros ? op::cast<f32>(stored_zero) : f32{common_zero}; }
};

struct CodedRow {
  static constexpr bool is_copyable = false;
  u64 weights;
  int filter;
};

INLINE CodedRow b_column(const Frame& f, Offset, Offset filter) { return {f.weights, static_cast<int>(filter)}; }

/// The part of the packed weights that follows `count` elements, which are padded to 16 bytes.
template <class Next, class T>
INLINE const Next* part_after(const T* start, i64 count) {
  return reinterpret_cast<const Next*>(reinterpret_cast<const uint4*>(start) + ceil_div(count * i64{sizeof(T)}, 16));
}

/// A filter's codes number `count * place` on. Past the end of K they are finite, and meet zeros in A.
template <int count>
INLINE Codes<count> read_codes(const CodedRow& row, u32 place) {
  using Word = typename Codes<count>::Word;
  constexpr int words = Codes<count>::bytes / sizeof(Word);
  constexpr u32 of_a_block = code_block / count, of_a_run = codes_together / count;
  constexpr i64 blocks = i64{coded_filters} * ceil_div(coded_depth, code_block);
  const CodeTables* const tables = global<const CodeTables>(row.weights);
  const Scale* const scales = part_after<Scale>(tables, has_tables);
  const Zero* const zeros = part_after<Zero>(scales, blocks);
  const Word* const codes = part_after<Word>(zeros, has_zeros ? blocks : 0);
  const i64 block = i64{place / of_a_block} * coded_filters + row.filter;
  const i64 run = i64{place / of_a_run} * coded_filters + row.filter;
  const bool exists = place < ceil_div(coded_depth, count);
  return {load_pack<words>(codes + (run * of_a_run + place % of_a_run) * words, exists),
          load_pack<1>(scales + block, exists)[0], has_zeros ? load_pack<1>(zeros + block, exists)[0] : Zero{}, tables};
}

/// Widens the codes of one block. All the threads of a warp must use it together.
struct Widener {
  f32 scale, zero;
  f32 own_value;  ///< A table of 16 is spread over the lanes.

  template <int count>
  INLINE explicit Widener(const Codes<count>& block)
      : scale(block.scale()),
        zero(block.zero()),
        own_value(!are_integers && code_bits == 4 ? block.tables->values[threadIdx.x % 16] : 0) {}

  /// The weight whose code starts at `bit` of a word.
  INLINE f32 weight(u32 word, int bit) const {
    if constexpr (are_integers) {
      // The code is masked into the mantissa of a float whose exponent gives that bit the value 1, which takes a
      // quarter of the time of a shift and a conversion.
      const int place = bit % 16;
      const f32 base = __uint_as_float((150 - place) << 23);
      const u32 code = word >> (bit - place) & ((1 << code_bits) - 1) << place;
      const f32 raised = __uint_as_float(code | __float_as_uint(base));
      return (has_zeros ? raised - base - zero : raised - (base + zero)) * scale;
    } else if constexpr (code_bits == 4) {
      return __shfl_sync(~0U, own_value, word >> bit & 31) * scale;
    } else {
      // In the places of an f32's fields, those of an 8-bit float are its value but for the exponent's bias.
      const u32 fields = i32(word << (24 - bit)) >> (1 + fraction_bits) & (0x80000000 | 0x7F << (23 - fraction_bits));
      return __uint_as_float(fields) * __uint_as_float((254 - exponent_bias) << 23) * scale;
    }
  }

  /// As two f16, the weights number `2 * pair` and the next of the eight whose codes start at `words`.
  INLINE u32 halves(const u32* words, int pair) const {
    if constexpr (are_integers && code_bits == 4) {
      // They become the mantissas of 1024 + low and 64 + high. The scale and the zero are rounded to f16.
      constexpr u32 bases = 0x54006400, common_zeros = common_zero << 20 | common_zero;
      u32 both = __byte_perm(words[0], 0, pair * 0x1111);
      asm("lop3.b32 %0, %0, 0x00F0000F, %1, 0xEA;" : "+r"(both) : "r"(bases));  // (both & mask) | bases
      asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(both) : "r"(has_zeros ? bases : bases | common_zeros));
      if (has_zeros) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(both) : "r"(joined(zero, zero)));
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(both) : "r"(joined(scale, scale)));
      return both;
    } else {
      const u32 word = code_bits == 4 ? words[0] >> 8 * pair : __byte_perm(words[0], words[1], 0x10 + 0x22 * pair);
      return joined(weight(word, 0), weight(word, code_bits));
    }
  }

 private:
  INLINE static u32 joined(f32 low, f32 high) {
    const f32 both[2] = {low, high};
    return bit_cast<u32>(narrow_pack<f16>(both));
  }
};

// The tiled GEMM widens a piece on its way into a stage.
INLINE Codes<piece_elements> read_piece(const CodedRow& row, int first, int) {
  return read_codes<piece_elements>(row, u32(first) / piece_elements);
}

template <int count>
INLINE uint4 widened(const Codes<count>& piece) {
  const Widener widener(piece);
  if constexpr (same<Element, f16> && are_integers && code_bits == 4 && count == 8) {
    const u32* const words = piece.words.lane;
    return {widener.halves(words, 0), widener.halves(words, 1), widener.halves(words, 2), widener.halves(words, 3)};
  } else {
    f32 weights[count];
#pragma unroll
    for (int i = 0; i < count; ++i) weights[i] = widener.weight(piece.words[i * code_bits / 32], i * code_bits % 32);
    return bit_cast<uint4>(narrow_pack<Element>(weights));
  }
}
