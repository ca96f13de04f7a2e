// Reductions, which round and wrap as NCCL's source does.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "nccl/types.h"

namespace fake::nccl {

// The upper half of a float, rounded to the nearest, with ties to even.
struct Bfloat16 {
  static constexpr uint16_t kNan = 0x7fc0;
  static constexpr uint32_t kJustUnderHalf = 0x7fff;
  uint16_t bits;

  Bfloat16(float x = 0) {
    const auto wide = std::bit_cast<uint32_t>(x);
    const uint32_t is_odd = (wide >> 16) & 1;
    bits = std::isnan(x) ? kNan : (wide + kJustUnderHalf + is_odd) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// A float of 8 bits. kLargest is the bits of its largest number, at which it saturates as NCCL's
// conversions do.
template <int kMantissaBits, int kBias, int kLargest>
struct Float8 {
  static constexpr int kSign = 0x80;
  static constexpr int kNan = 0x7f;
  static constexpr int kLeastExponent = 1 - kBias;
  static constexpr int kLeadingOne = 1 << kMantissaBits;
  uint8_t bits;

  static float decode(int magnitude) {
    const int exponent = magnitude >> kMantissaBits;
    if (exponent == 0) return ldexpf(magnitude, kLeastExponent - kMantissaBits);  // A subnormal.
    return ldexpf(kLeadingOne + magnitude % kLeadingOne, exponent - kBias - kMantissaBits);
  }

  static int encode(float magnitude) {
    if (std::isnan(magnitude)) return kNan;
    if (magnitude >= decode(kLargest)) return kLargest;
    if (magnitude == 0) return 0;
    const int exponent = std::max(ilogbf(magnitude), kLeastExponent);
    const int mantissa = nearbyintf(ldexpf(magnitude, kMantissaBits - exponent));
    return ((exponent - kLeastExponent) << kMantissaBits) + mantissa;  // Its leading one carries.
  }

  Float8(float x = 0) : bits(encode(fabsf(x)) | (std::signbit(x) ? kSign : 0)) {}

  operator float() const {
    const int magnitude = bits & ~kSign;
    if (magnitude > kLargest) return NAN;
    return bits & kSign ? -decode(magnitude) : decode(magnitude);
  }
};
using Float8E4M3 = Float8<3, 7, 0x7e>;
using Float8E5M2 = Float8<2, 15, 0x7b>;

// What each rank brings to a call.
struct Contribution {
  Header header;
  Factor factor;
  const char* data;
};

// Whether the op multiplies each input before the sum. AVG does so on floats, and on integers it
// divides the sum, which may have wrapped by then.
bool scales_inputs(int op, int type) {
  return op == PreMulSum || (op == Avg && is_float(type));
}

// How many elements a scaling reduction writes in a communicator of one rank. NCCL from 2.19 and
// below 2.29.7 rounds each block's share down, and so leaves a tail unwritten:
// https://github.com/NVIDIA/nccl/issues/1950
size_t written_by_one_rank(const Call& call) {
  constexpr bool kHasFault = is_at_least(2, 19) && !is_at_least(2, 29, 7);
  constexpr size_t kMostBlocks = 32;
  constexpr size_t kBlockBytes = 16384;
  constexpr size_t kPackBytes = 16;
  if (!kHasFault || !is_float(call.type)) return call.count;
  const auto divide_up = [](size_t a, size_t b) { return (a + b - 1) / b; };
  const size_t pack = kPackBytes / kTypes[call.type].bytes;
  const size_t blocks = std::min(kMostBlocks, divide_up(call.part_bytes(), kBlockBytes));
  const size_t share = divide_up(call.count / blocks, pack) * pack;
  return std::min(call.count, blocks * share);
}

// Each step is computed as a Wide, and its result is rounded to a Stored.
template <class Stored, class Wide = Stored>
void reduce_as(const Call& call, int op, const std::vector<Contribution>& from) {
  const auto rounded = [](Wide x) { return Wide(Stored(x)); };
  const auto combine = [&](Wide a, Wide b) {
    if (op == Max) return std::max(a, b);
    if (op == Min) return std::min(a, b);
    return rounded(op == Prod ? a * b : a + b);
  };
  const int size = from.size();
  const bool scales = scales_inputs(op, call.type);
  const Wide reciprocal = Wide(1.0 / size);
  std::vector<Wide> factors(size, is_fp8(call.type) ? reciprocal : rounded(reciprocal));
  if (op == PreMulSum) {
    for (int rank = 0; rank < size; rank++) {
      factors[rank] = Wide(*reinterpret_cast<const Stored*>(from[rank].factor.value));
    }
  }

  const size_t count = size == 1 && scales ? written_by_one_rank(call) : call.count;
  for (size_t i = 0; i < count; i++) {
    Wide total = 0;
    for (int rank = 0; rank < size; rank++) {
      Wide x = Wide(reinterpret_cast<const Stored*>(from[rank].data)[i]);
      if (scales) x = rounded(x * factors[rank]);
      total = rank == 0 ? x : combine(total, x);
    }
    if (op == Avg && !scales) total /= Wide(size);
    reinterpret_cast<Stored*>(call.out)[i] = Stored(total);
  }
}

// Reduces the ranks' data into the call's output, in rank order.
void reduce(const Call& call, int op, const std::vector<Contribution>& from) {
  switch (call.type) {
    case I8: return reduce_as<int8_t>(call, op, from);
    case U8: return reduce_as<uint8_t>(call, op, from);
    case I32: return reduce_as<int32_t>(call, op, from);
    case U32: return reduce_as<uint32_t>(call, op, from);
    case I64: return reduce_as<int64_t>(call, op, from);
    case U64: return reduce_as<uint64_t>(call, op, from);
    case F16: return reduce_as<_Float16, float>(call, op, from);
    case F32: return reduce_as<float>(call, op, from);
    case F64: return reduce_as<double>(call, op, from);
    case BF16: return reduce_as<Bfloat16, float>(call, op, from);
    case E4M3: return reduce_as<Float8E4M3, float>(call, op, from);
    case E5M2: return reduce_as<Float8E5M2, float>(call, op, from);
  }
}

}  // namespace fake::nccl
