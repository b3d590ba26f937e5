/* float16 and bfloat16, in integer arithmetic that every processor does alike. */
#include <float.h>
#include <math.h>

#include "kernels.h"

#define SIGN 0x80000000u
/* The difference of float's and float16's exponent biases, in place. */
#define REBIAS (112u << 23)
#define FLOAT16_NORMAL_MIN 0x38800000u

typedef uint16_t __attribute__((aligned(1), may_alias)) half;

EV_INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

EV_INLINE float float_of(uint32_t bits)
{
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

double ev_weight_max(ev_dtype dtype)
{
    const double limits[] = {[EV_FLOAT32] = FLT_MAX,
                             [EV_FLOAT64] = DBL_MAX,
                             [EV_FLOAT16] = 65504,
                             [EV_BFLOAT16] = 0x1.FEp127};
    return limits[dtype];
}

EV_VECTORIZED void ev_widen(ev_dtype dtype, const void *stored, float *restrict weights,
                            size_t count)
{
    const half *halves = stored;
    if (dtype == EV_BFLOAT16) {
        for (size_t i = 0; i < count; i++) weights[i] = float_of((uint32_t)halves[i] << 16);
        return;
    }
    /* Infinity and NaN come out as finite values past float16's range. */
    for (size_t i = 0; i < count; i++) {
        uint32_t size = halves[i] & 0x7FFFu, sign = (uint32_t)halves[i] << 16 & SIGN;
        uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
        weights[i] = float_of(sign | (size < 0x400 ? subnormal : (size << 13) + REBIAS));
    }
}

EV_VECTORIZED void ev_narrow(ev_dtype dtype, const float *restrict weights, void *stored,
                             size_t count)
{
    half *halves = stored;
    if (dtype == EV_BFLOAT16) {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = bits_of(weights[i]);
            halves[i] = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(weights[i]), size = bits & ~SIGN;
        uint32_t normal = (size - REBIAS + 0xFFF + (size >> 13 & 1)) >> 13;
        /* Floats from 0.5 to 1 are as far apart as float16's subnormals. */
        uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
        halves[i] =
            (uint16_t)((bits & SIGN) >> 16 | (size < FLOAT16_NORMAL_MIN ? subnormal : normal));
    }
}

EV_VECTORIZED void ev_narrow_randomly(ev_dtype dtype, const float *restrict weights, void *stored,
                                      size_t count, uint64_t key)
{
    /* Each random number serves four columns. */
    union {
        uint64_t words[EV_DIM_MAX / 4];
        uint16_t columns[EV_DIM_MAX];
    } noise;
    for (size_t i = 0; i < (count + 3) / 4; i++) noise.words[i] = ev_random(key, i);

    half *halves = stored;
    if (dtype == EV_BFLOAT16) {
        for (size_t i = 0; i < count; i++)
            halves[i] = (uint16_t)((bits_of(weights[i]) + noise.columns[i]) >> 16);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(weights[i]), size = bits & ~SIGN;
        uint32_t small = EV_MIN(size, FLOAT16_NORMAL_MIN);
        uint32_t subnormal = (uint32_t)(int32_t)(float_of(small) * 0x1p37f);
        uint32_t fixed = size < FLOAT16_NORMAL_MIN ? subnormal : size - REBIAS;
        halves[i] = (uint16_t)((bits & SIGN) >> 16 | (fixed + (noise.columns[i] >> 3)) >> 13);
    }
}

double ev_record_largest(const ev_layout *layout, const uint8_t *record, double weight_max)
{
    const ev_kernels *kernels = ev_kernels_of(layout);
    float wide[EV_DIM_MAX];
    if (ev_is_narrow(layout)) ev_widen(layout->dtype, record, wide, layout->dim);
    double weights =
        kernels->largest(ev_is_narrow(layout) ? wide : (const void *)record, layout->dim);
    double slots = kernels->largest(record + ev_weight_bytes(layout), ev_slot_values(layout));
    return weights > EV_MIN(weight_max, ev_weight_max(layout->dtype)) ? INFINITY
                                                                      : EV_MAX(weights, slots);
}
