/* Floats of 16, 32 and 64 bits as operands, and conversions and an exponential that a compiler can vectorize. */
#include <math.h>

#define TILE 1024 /* how many values are worked on at a time */

enum { FLOAT32, FLOAT64, BFLOAT16, FLOAT16 };

INLINE float from_bits(uint32_t bits) {
    float value;
    return memcpy(&value, &bits, 4), value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    return memcpy(&bits, &value, 4), bits;
}

INLINE float widen(uint16_t bits, int dtype) {
    if (dtype == BFLOAT16) return from_bits((uint32_t)bits << 16);
    uint32_t size = bits & 0x7fffu;
    uint32_t wide = size >= 0x7c00 ? size << 13 | 0x7f800000
                    : size >= 0x400 ? (size << 13) + 0x38000000 : to_bits((float)(int32_t)size * 0x1p-24f);
    return from_bits(wide | (uint32_t)(bits & 0x8000u) << 16);
}

/* Rounds to the nearest, and a tie to the even. */
INLINE uint16_t narrow(float value, int dtype) {
    uint32_t bits = to_bits(value), size = bits & 0x7fffffff;
    if (dtype == BFLOAT16) return size > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - 0x3f000000; /* the addition does the rounding */
    uint32_t small = size > 0x7f800000 ? 0x7e00 : size >= 0x47800000 ? 0x7c00 : size < 0x38800000 ? subnormal : normal;
    return small | (bits >> 16 & 0x8000);
}

/* exp(x) = 2^n exp(r), with r small enough for eight terms of the series. It is right to about one last place. */
INLINE float exp_float(float x) {
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f; /* the addition rounds to an integer */
    float r = x - n * 0.693359375f + n * 2.12194440e-4f, square = r * r;  /* log 2, in two parts */
    float high = (1.f / 24 + r * (1.f / 120)) + square * (1.f / 720 + r * (1.f / 5040));
    float sum = 1 + (r + square * ((1.f / 2 + r * (1.f / 6)) + square * high));
    uint32_t power = to_bits(shifted) - 0x4b400000 + 254, half = power >> 1; /* 2^n itself may not be a float */
    uint32_t bits = to_bits(sum * from_bits(half << 23) * from_bits((power - half) << 23));
    uint32_t over = -(uint32_t)(x > 89), under = -(uint32_t)(x < -104); /* as masks, they make no branch */
    return from_bits((bits & ~(over | under)) | (over & 0x7f800000));
}

/* Near 0, where 1 - 2 / (exp(2x) + 1) would cancel digits, it is five steps of Lambert's continued fraction. */
INLINE float tanh_float(float x) {
    float size = fabsf(x), square = x * x, far = exp_float(2 * size) + 1;
    float above = size * square * (315 + 14 * square), below = 945 + square * (420 + 15 * square);
    int near = size < 0.75f;
    return copysignf((near ? size : 1) - (near ? above : 2) / (near ? below : far), x);
}

/* Rows whose values are evenly spaced. */
typedef struct {
    Rows rows;
    int64_t across, itemsize;
    int dtype;
    int direct;    /* the values of a row can be used where they lie */
    Writer writer; /* of a result */
} Floats;

static int read_dtype(int *dtype, PyObject *object, int64_t itemsize) {
    int64_t code;
    if (!integer(object, &code)) return 0;
    *dtype = code;
    return require(0 <= code && code <= FLOAT16 && itemsize == (code == FLOAT64 ? 8 : code == FLOAT32 ? 4 : 2),
                   "the array has another dtype");
}

static int as_floats(Call *call, Floats *f, const Array *a, int outer, int widthless, PyObject *dtype) {
    Rows *r = &f->rows;
    if (!read_dtype(&f->dtype, dtype, a->itemsize) || !as_rows(r, a, outer, widthless)) return 0;
    if (r->row.ndim > 1 || (r->row.ndim && r->chunk != a->itemsize)) { /* no one stride describes a row */
        char *copy = scratch(call, r->lines * r->width * r->bytes);
        if (!copy) return 0;
        for (int64_t line = 0; line < r->lines; line++)
            copy_rows(&(Writer){0}, r, copy + line * r->width * r->bytes, line_of(r, line), 0, r->width, 1);
        r->data = copy, r->step = r->bytes, r->row.ndim = 0, r->outer = (Axes){1, {r->lines}, {r->width * r->bytes}};
    }
    f->itemsize = a->itemsize, f->across = r->row.ndim ? r->row.stride[0] : a->itemsize;
    uintptr_t offsets = (uintptr_t)r->data | r->step;
    for (int i = 0; i < r->outer.ndim; i++) offsets |= r->outer.stride[i];
    f->direct = f->dtype <= FLOAT64 && f->across == f->itemsize && offsets % f->itemsize == 0;
    return 1;
}
