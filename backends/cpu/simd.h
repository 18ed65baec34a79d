// Vectors of fp32, as wide as the processor's, and their loads and stores in each storage type.
// Only the compiler's vector extensions are used: an intrinsics header would triple the build time.
#pragma once
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE static inline __attribute__((always_inline))
#define ALWAYS_INLINE __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t count_of(int64_t size, int64_t each) { return (size + each - 1) / each; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__FMA__)
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  return a;
#else
  return a * b + c;
#endif
}

// The same, for a running sum, which keeps its register.
INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__FMA__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// GCC splits these two conversions into halves, so on x86 they are spelled out.
INLINE Bits as_upper_halves(const Halves& h) {
#if defined(__AVX512F__)
  Bits b;
  asm("vpmovzxwd %1, %0" : "=v"(b) : "vm"(h));
  return b << 16;
#elif defined(__AVX2__)
  // A broadcasting load and a shuffle within each half are cheaper than a move across the halves.
  Bits b, places = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  asm("vbroadcasti128 %1, %0; vpshufb %2, %0, %0" : "=&x"(b) : "m"(h), "x"(places));
  return b;
#else
  return __builtin_convertvector(h, Bits) << 16;
#endif
}

INLINE Halves upper_halves(Bits b) {
#if defined(__AVX512F__)
  Halves h;
  asm("vpmovdw %1, %0" : "=v"(h) : "v"(b >> 16));
  return h;
#elif defined(__AVX2__)
  Halves h;
  asm("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(h) : "x"(b >> 16));
  return h;
#else
  return __builtin_convertvector(b >> 16, Halves);
#endif
}

// How a storage type widens to fp32, narrows from it, and rounds while staying in fp32.
template <class T> struct Format;

template <> struct Format<float> {
  typedef Vec Packed;
  INLINE Vec widen(Vec v) { return v; }
  INLINE Vec narrow(Vec v) { return v; }
  INLINE Vec round(Vec v) { return v; }
};

template <> struct Format<BFloat16> {
  typedef Halves Packed;
  INLINE Vec widen(const Halves& h) { return (Vec)as_upper_halves(h); }
#if defined(__AVX512BF16__)
  INLINE Halves narrow(Vec v) {  // flushes values below 1.2e-38 to zero
    Halves h;
    asm("vcvtneps2bf16 %1, %0" : "=v"(h) : "v"(v));
    return h;
  }
  INLINE Vec round(Vec v) { return widen(narrow(v)); }
#else
  INLINE Halves narrow(Vec v) { return upper_halves(nearest_even(v)); }
  INLINE Vec round(Vec v) { return (Vec)(nearest_even(v) & 0xffff0000); }
#endif
  INLINE Bits nearest_even(Vec v) {
    Bits b = (Bits)v;
    Bits rounded = b + 0x7fff + (b >> 16 & 1);
#if defined(ONLY_BFLOAT16)
    return rounded;  // only a NaN from a wider type has low bits that could carry into its sign
#else
    return v == v ? rounded : Bits{} + 0x7fc00000;
#endif
  }
};

template <> struct Format<Float16> {
  typedef Halves Packed;
#if defined(__F16C__)
  INLINE Vec widen(Halves h) {
    Vec v;
    asm("vcvtph2ps %1, %0" : "=v"(v) : "vm"(h));
    return v;
  }
  INLINE Halves narrow(Vec v) {
    Halves h;
    asm("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(v));
    return h;
  }
#elif defined(__ARM_FP16_FORMAT_IEEE) || defined(__FLT16_MAX__)
#if defined(__ARM_FP16_FORMAT_IEEE)
  typedef __fp16 Native __attribute__((vector_size(2 * LANES)));
#else
  typedef _Float16 Native __attribute__((vector_size(2 * LANES)));
#endif
  INLINE Vec widen(Halves h) { return __builtin_convertvector((Native)h, Vec); }
  INLINE Halves narrow(Vec v) { return (Halves) __builtin_convertvector(v, Native); }
#else
  static Vec widen(Halves);  // No fp16 on this target: a kernel that needs it fails to load.
  static Halves narrow(Vec);
#endif
  INLINE Vec round(Vec v) { return widen(narrow(v)); }
};

// Lanes past `n` are loaded as zero and never stored.
template <class T> INLINE Vec load(const T* p, int n) {
  if constexpr (sizeof(T) == 2)
    if (n == LANES) return Format<T>::widen(*(const Halves*)p);  // straight from memory, not by way of the stack
  typename Format<T>::Packed packed = {};
  memcpy(&packed, p, n * sizeof(T));
  return Format<T>::widen(packed);
}

template <class T> INLINE void store(T* p, Vec v, int n) {
  typename Format<T>::Packed packed = Format<T>::narrow(v);
  memcpy(p, &packed, n * sizeof(T));
}

template <class T> INLINE Vec round_to(Vec v) { return Format<T>::round(v); }

// Calls body(offset, lanes) along a row. For all but the last vector, `lanes` is a constant.
template <class Body> INLINE void for_vectors(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + LANES <= width; i += LANES) body(i, LANES);
  if (__builtin_expect(i < width, 0)) body(i, int(width - i) % LANES);
}

INLINE Four sum_fours(Vec v) {
  Four parts[LANES / 4];
  memcpy(parts, &v, sizeof v);
  for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
  return parts[0];
}

INLINE float sum_lanes(Vec v) {
  Four four = sum_fours(v);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// In each four lanes, the sums of a's two pairs and then of b's.
INLINE Vec sum_pairs(Vec a, Vec b) {
#if defined(__AVX__)
  Vec even, odd;
  asm("vshufps $0x88, %2, %1, %0" : "=v"(even) : "v"(a), "v"(b));
  asm("vshufps $0xdd, %2, %1, %0" : "=v"(odd) : "v"(a), "v"(b));
  return even + odd;
#else
  return Vec{a[0], a[2], b[0], b[2]} + Vec{a[1], a[3], b[1], b[3]};
#endif
}

INLINE Four sum_lanes_of_each(Vec a, Vec b, Vec c, Vec d) { return sum_fours(sum_pairs(sum_pairs(a, b), sum_pairs(c, d))); }

// malloc maps a block this large afresh each time, and its page faults then cost more than the kernel.
template <class T> INLINE void prefer_huge_pages(T* output, int64_t elements) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  if (elements * sizeof(T) < 16 * HUGE_PAGE) return;
  uintptr_t first = (uintptr_t(output) + HUGE_PAGE - 1) & -HUGE_PAGE, last = uintptr_t(output + elements) & -HUGE_PAGE;
  madvise((void*)first, last - first, MADV_HUGEPAGE);
#endif
}

// Waking threads does not pay on small inputs. It is all or one, since OpenMP is slow to resize its pool.
INLINE int useful_threads(int64_t elements, int threads) {
  return elements < 65536 ? 1 : threads;
}

// Calls body(first, last, part) on each of `parts` equal shares of `count` items, a thread for each.
template <class Body> INLINE void in_parallel(int64_t count, int parts, Body body) {
  if (parts == 1) return body(0, count, 0);
#pragma omp parallel for num_threads(parts) schedule(static)
  for (int part = 0; part < parts; part++) body(count * part / parts, count * (part + 1) / parts, part);
}
