/* The most that one core can multiply, and can read. */
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
/* So many independent sums hide the latency of each step. */
#define SUMS 12

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));
enum { LANES = BYTES / sizeof(float) };

/* Do about that many multiply-adds of floats. */
float multiply(size_t count, float factor) {
    vector sums[SUMS], total = {0};
    for (int i = 0; i < SUMS; i++) sums[i] = total + (float)i;
    for (size_t done = 0; done < count; done += SUMS * LANES)
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + 1;
    for (int i = 0; i < SUMS; i++) total += sums[i];
    return total[0];
}

/* Read that many floats, as four streams. */
float read_all(const vector *data, size_t count) {
    vector a = {0}, b = {0}, c = {0}, d = {0};
    size_t part = count / LANES / 4;
    for (size_t i = 0; i < part; i++) {
        a += data[i];
        b += data[i + part];
        c += data[i + 2 * part];
        d += data[i + 3 * part];
    }
    vector total = a + b + c + d;
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += total[i];
    return sum;
}
