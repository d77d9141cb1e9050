#pragma once

#include <type_traits>

#include "core/quant/codebook.h"
#include "cpu/simd/fields.h"

// Two ways to look up 32 entries of a codebook. values<v>() is vector v of those entries laid end to end.
namespace moraine::cpu::MORAINE_ISA {

// Stores a vector so that its lanes can be loaded as scalars. Without the barrier, the compiler takes the lanes out of
// the register one by one, which costs far more than loads.
template <class Array, class Vector>
MORAINE_INLINE void park(Array& memory, Vector value) {
  write(&memory, value);
  asm("" : "+m"(memory));
}

template <const auto& kBook>
using EntryOf = std::remove_cvref_t<decltype(kBook.entries[0])>;

template <const auto& kBook>
constexpr int kEntriesOf = std::extent_v<decltype(kBook.entries)>;

// The ways in which formats store 32 indices. Each gives them as two vectors of 16-bit numbers, of which number
// place(i) is index i.

// Bytes, in fours that begin kStep bytes apart.
template <int kStep>
struct ByteIndices {
  const std::byte* at;

  static constexpr int place(int i) { return i; }
  MORAINE_INLINE size_t operator[](int i) const { return read<uint8_t>(at + i / 4 * kStep + i % 4); }
  MORAINE_INLINE Words8 half(int which) const {
    static_assert(kStep == 4 || kStep == 8);
    if constexpr (kStep == 4) return sixteen_bytes(at + 16 * which);
    return bytes_of_even_words(at + 32 * which);
  }
};

// The low nine bits of 16-bit numbers.
struct NineBitIndices {
  const std::byte* at;

  static constexpr int place(int i) { return i; }
  MORAINE_INLINE Words8 half(int which) const { return read<Words8>(at + 32 * which) & 0x01ff01ffU; }
};

// Low bytes in memory and high bytes in a vector.
struct SplitIndices {
  const std::byte* low;
  Words8 high;

  static constexpr int place(int i) { return i / 8 % 2 * 16 + i / 16 * 8 + i % 8; }
  MORAINE_INLINE Words8 half(int which) const { return interleave_bytes(read<Words8>(low), high, which); }
};

// Looks each entry up with a load of its own. Indices that are not plain bytes are first parked in memory.
template <const auto& kBook, class Indices>
class LoadedEntries {
 public:
  MORAINE_INLINE explicit LoadedEntries(const Indices& indices) {
    if constexpr (kInPlace) {
      indices_ = indices;
    } else {
      for (int which = 0; which < 2; ++which) park(indices_[which], indices.half(which));
    }
  }

  template <int kVector>
  MORAINE_INLINE Words values() const {
    constexpr int kPerRun = OperandSpan::kRun / sizeof(EntryOf<kBook>);
#ifdef MORAINE_NEON
    return gather_quad<EntryOf<kBook>>(
        [&](int i) __attribute__((always_inline)) { return &kBook.entries[index(kPerRun / 2 * kVector + i)]; });
#else
    return join_runs<kVector>([&](int run) __attribute__((always_inline)) {
      return gather<EntryOf<kBook>>(
          [&](int i) __attribute__((always_inline)) { return &kBook.entries[index(kPerRun * run + i)]; });
    });
#endif
  }

 private:
  static constexpr bool kInPlace = requires(Indices indices) { indices[0]; };

  MORAINE_INLINE size_t index(int i) const {
    if constexpr (kInPlace) {
      return indices_[i];
    } else {
      return indices_[Indices::place(i) / 16][Indices::place(i) % 16];
    }
  }

  std::conditional_t<kInPlace, Indices, uint16_t[2][16]> indices_;
};

#ifdef MORAINE_512

// A codebook with 16 bits an entry, which number its values' levels: the even values' in the low byte.
template <const auto& kBook>
struct PackedBook {
  static constexpr int kPairs = sizeof(EntryOf<kBook>) / 2;  // of values
  static constexpr int kFieldBits = 8 / kPairs;

  constexpr PackedBook() {
    for (int i = 0; i < kEntriesOf<kBook>; ++i) {
      for (int value = 0; value < 2 * kPairs; ++value) {
        int level = 0;
        while (uint8_t(kBook.all_levels >> (8 * level)) != uint8_t(kBook.entries[i] >> (8 * value))) ++level;
        entries[i] |= level << (value % 2 * 8 + value / 2 * kFieldBits);
      }
    }
  }

  alignas(kCacheLine) uint16_t entries[kEntriesOf<kBook>] = {};
};

// Looks up all 32 entries at once, with one permutation for each 64 entries of the packed codebook, and unpacks them in
// registers.
template <const auto& kBook, class Indices>
class PickedEntries {
 public:
  MORAINE_INLINE explicit PickedEntries(const Indices& indices)
      : packed_(pick<0, kEntriesOf<kBook>>(Shorts(concatenate(Ints8(indices.half(0)), Ints8(indices.half(1)))))) {}

  template <int kVector>
  MORAINE_INLINE Words values() const {
    const Shorts pairs = [&]<int... kPair>(std::integer_sequence<int, kPair...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(packed_, packed_, Indices::place((32 * kVector + kPair) / Book::kPairs)...) >>
             Shorts{(kPair % Book::kPairs * Book::kFieldBits)...};
    }(std::make_integer_sequence<int, 32>{});
    constexpr uint32_t kFields = ((1U << Book::kFieldBits) - 1) * quant::kEachByte;
    return pick_bytes(quad_of(kBook.all_levels, 0), Words(pairs) & kFields);
  }

 private:
  using Book = PackedBook<kBook>;
  static constexpr Book kPacked{};

  template <int kFirst, int kCount>
  MORAINE_INLINE static Shorts pick(Shorts indices) {
    if constexpr (kCount == 64) {
      return pick_shorts(kPacked.entries + kFirst, indices);
    } else {
      constexpr uint16_t kHalf = kCount / 2;
      const Shorts lower = pick<kFirst, kHalf>(indices);
      const Shorts upper = pick<kFirst + kHalf, kHalf>(indices);
      return (indices & kHalf) != 0 ? upper : lower;
    }
  }

  Shorts packed_;
};

// PickedEntries costs more with each entry that the codebook has, and LoadedEntries does not.
template <const auto& kBook, class Indices>
using Entries =
    std::conditional_t<kEntriesOf<kBook> <= 512, PickedEntries<kBook, Indices>, LoadedEntries<kBook, Indices>>;

#else

template <const auto& kBook, class Indices>
using Entries = LoadedEntries<kBook, Indices>;

#endif

// Vector kVector of a span that takes 64 entries.
template <int kVector, class Half>
MORAINE_INLINE Words values_of(const Half& first, const Half& second) {
  return (kVector < kSpanVectors / 2 ? first : second).template values<kVector % (kSpanVectors / 2)>();
}

}  // namespace moraine::cpu::MORAINE_ISA
