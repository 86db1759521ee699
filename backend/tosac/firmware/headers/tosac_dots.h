/* A vector's products with the rows of a matrix, four rows at a time, which may leave out a constant's zeros. In both
 * forms each product is four sums, of every fourth term. Only generated code may use this file, since it can change. */
#ifndef TOSAC_DOTS_H
#define TOSAC_DOTS_H

#include <stddef.h>

#include "tosac_reals.h"

TOSAC_BEGIN_EXACT_FLOATS

#define TOSAC_DOT_SUMS (16 / TOSAC_REALS)

TOSAC_INLINE float tosac_dot_total(const float *parts, const float *bias, int32_t row)
{
    const float total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    return bias ? total + bias[row] : total;
}

TOSAC_INLINE void tosac_dots_clear(tosac_reals *sums)
{
    TOSAC_IN_REGISTERS
    for (int32_t number = 0; number < TOSAC_DOT_SUMS; number++) {
        sums[number] = tosac_reals_of(0.0f);
    }
}

/* Of the first `count` rows, or all four. */
TOSAC_INLINE void tosac_dots_store(const tosac_reals *sums, int32_t count, const float *bias, float *y)
{
#if TOSAC_HELIUM_FLOAT
    float rows[16];
    TOSAC_IN_REGISTERS
    for (int32_t row = 0; row < 4; row++) {
        vstrwq_f32(rows + 4 * row, sums[row]);
    }
    const float32x4x4_t parts = vld4q_f32(rows);
    const float32x4_t totals = vaddq_f32(vaddq_f32(parts.val[0], parts.val[1]), vaddq_f32(parts.val[2], parts.val[3]));
    tosac_reals_store_first(y, bias ? vaddq_f32(totals, tosac_reals_load_first(bias, 0, count)) : totals, count);
#else
    TOSAC_IN_REGISTERS
    for (int32_t row = 0; row < 4; row++) {
        if (row < count) {
            y[row] = tosac_dot_total(sums + 4 * row, bias, row);
        }
    }
#endif
}

/* Rows that have every term. */

/* Adds up to four terms to each of `rows`. */
TOSAC_INLINE void tosac_dots_step(tosac_reals *sums, int32_t rows, int32_t terms, const float *x,
                                  const float *const *weights)
{
    TOSAC_IN_REGISTERS
    for (int32_t lane = 0; lane < 4; lane += TOSAC_REALS) {
        if (lane < terms) {
            const tosac_reals factors = tosac_reals_load_first(x, lane, terms - lane);
            TOSAC_IN_REGISTERS
            for (int32_t row = 0; row < rows; row++) {
                tosac_reals *const sum = sums + (4 * row + lane) / TOSAC_REALS;
                const tosac_reals own = terms < 4 ? tosac_reals_load_first(weights[row], lane, terms - lane)
                                                  : tosac_reals_load(weights[row] + lane);
                *sum = tosac_reals_plus(*sum, factors, own);
            }
        }
    }
}

TOSAC_INLINE void tosac_dots_of_whole_rows(int32_t rows, int32_t terms, int32_t row_step, const float *x,
                                           const float *matrix, const float *bias, float *y)
{
    tosac_reals sums[TOSAC_DOT_SUMS];
    const float *weights[4];
    tosac_dots_clear(sums);
    TOSAC_IN_REGISTERS
    for (int32_t row = 0; row < 4; row++) {
        weights[row] = matrix + (row < rows ? row * row_step : 0);
    }
    for (int32_t left = terms / 4; left > 0; left--) {
        tosac_dots_step(sums, rows, 4, x, weights);
        x += 4;
        TOSAC_IN_REGISTERS
        for (int32_t row = 0; row < rows; row++) {
            TOSAC_ADVANCE(weights[row], 4);
        }
    }
    tosac_dots_step(sums, rows, terms % 4, x, weights);
    tosac_dots_store(sums, rows, bias, y);
}

/* For the numbers that Helium cannot take. */
static inline void tosac_dots_in_scalars(int32_t rows, int32_t terms, int32_t row_step, const float *x,
                                         const float *matrix, const float *bias, float *y)
{
    for (int32_t row = 0; row < rows; row++) {
        float parts[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        for (int32_t term = 0; term < terms; term++) {
            TOSAC_STAY_SCALAR;
            parts[term % 4] = tosac_fma(x[term], matrix[row * row_step + term], parts[term % 4]);
        }
        y[row] = tosac_dot_total(parts, bias, row);
    }
}

/* `bias` may be NULL. */
TOSAC_INLINE void tosac_dots(int32_t rows, int32_t terms, int32_t row_step, const float *x, const float *matrix,
                             const float *bias, float *y)
{
    const int32_t in_fours = rows - rows % 4;
    tosac_reals_watch();
    for (int32_t row = 0; row < in_fours; row += 4) {
        tosac_dots_of_whole_rows(4, terms, row_step, x, matrix + row * row_step, bias ? bias + row : NULL, y + row);
    }
    if (in_fours < rows) {
        tosac_dots_of_whole_rows(rows - in_fours, terms, row_step, x, matrix + in_fours * row_step,
                                 bias ? bias + in_fours : NULL, y + in_fours);
    }
    if (tosac_reals_met_unusual()) {
        tosac_dots_in_scalars(rows, terms, row_step, x, matrix, bias, y);
    }
}

/* Rows that are mostly zeros. Each four rows take the same number of steps, and a step has four weights of each.
 * For each four rows `places` has that number, and then where the weights belong: the start of each row's band, or if
 * they are scattered the place of each one. No row has a place twice. */

typedef struct {
    int32_t rows, terms;
    int is_scattered;
    const int16_t *places;
    const float *weights, *bias;
} tosac_sparse;

/* A weight that is left out is still a zero, and so makes NaN of a term that is not finite. */
static inline void tosac_sparse_in_scalars(tosac_sparse matrix, const float *x, float *y)
{
    int32_t not_finite = 0;
    for (int32_t term = 0; term < matrix.terms; term++) {
        TOSAC_STAY_SCALAR;
        not_finite += !tosac_isfinite(x[term]);
    }
    for (int32_t row = 0; row < matrix.rows; row++) {
        const int32_t steps = matrix.places[0], own = row % 4;
        float parts[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        int32_t not_met = not_finite;
        for (int32_t term = 0; term < 4 * steps; term++) {
            const int32_t entry = term / 4 * 16 + own * 4 + term % 4;
            const float factor = x[matrix.is_scattered ? matrix.places[1 + entry] : matrix.places[1 + own] + term];
            TOSAC_STAY_SCALAR;
            parts[term % 4] = tosac_fma(factor, matrix.weights[entry], parts[term % 4]);
            not_met -= !tosac_isfinite(factor);
        }
        y[row] = not_met > 0 ? NAN : tosac_dot_total(parts, matrix.bias, row);
        if (own == 3) {
            matrix.places += 1 + (matrix.is_scattered ? 16 * steps : 4);
            matrix.weights += 16 * steps;
        }
    }
}

/* False also if their sum overflows. */
TOSAC_INLINE int tosac_seem_finite(const float *x, int32_t count)
{
    tosac_reals sum = tosac_reals_of(0.0f);
    for (int32_t left = count / 16; left > 0; left--) {
        TOSAC_IN_REGISTERS
        for (int32_t place = 0; place < 16; place += TOSAC_REALS) {
            sum = tosac_reals_add(sum, tosac_reals_load_at(x, place));
        }
        x += 16;
    }
    const int32_t rest = count % 16; /* In the loop's condition, a sanitizer's check would make GCC drop the pragma. */
    TOSAC_IN_REGISTERS
    for (int32_t place = 0; place < rest; place += TOSAC_REALS) {
        sum = tosac_reals_add(sum, tosac_reals_load_first(x, place, rest - place));
    }
    return tosac_reals_are_finite(sum);
}

TOSAC_INLINE tosac_reals tosac_reals_pick(const float *x, const int16_t *places)
{
#if TOSAC_HELIUM_FLOAT
    return vldrwq_gather_shifted_offset_f32(x, vreinterpretq_u32_s32(vldrhq_s32(places)));
#else
    return x[*places];
#endif
}

/* The next four rows, of which `count` are real. */
TOSAC_INLINE void tosac_sparse_rows(tosac_sparse *matrix, int32_t count, const float *x, const float *bias, float *y)
{
    tosac_reals sums[TOSAC_DOT_SUMS];
    const float *bands[4];
    int32_t steps = *matrix->places++;
    tosac_dots_clear(sums);
    TOSAC_IN_REGISTERS
    for (int32_t row = 0; row < 4; row++) {
        bands[row] = matrix->is_scattered ? x : x + *matrix->places++;
    }
    do {
        TOSAC_IN_REGISTERS
        for (int32_t entry = 0; entry < 16; entry += TOSAC_REALS) {
            tosac_reals *const sum = sums + entry / TOSAC_REALS;
            const tosac_reals factors = matrix->is_scattered ? tosac_reals_pick(x, matrix->places + entry)
                                                             : tosac_reals_load(bands[entry / 4]);
            *sum = tosac_reals_plus(*sum, factors, tosac_reals_load(matrix->weights));
            TOSAC_ADVANCE(matrix->weights, TOSAC_REALS);
            if (!matrix->is_scattered) {
                TOSAC_ADVANCE(bands[entry / 4], TOSAC_REALS);
            }
        }
        matrix->places += matrix->is_scattered ? 16 : 0;
    } while (--steps > 0);
    tosac_dots_store(sums, count, bias, y);
}

TOSAC_INLINE void tosac_sparse_dots(tosac_sparse matrix, const float *x, float *y)
{
    const int32_t in_fours = matrix.rows - matrix.rows % 4;
    tosac_sparse rest = matrix;
    tosac_reals_watch();
    for (int32_t row = 0; row < in_fours; row += 4) {
        tosac_sparse_rows(&rest, 4, x, matrix.bias ? matrix.bias + row : NULL, y + row);
    }
    if (in_fours < matrix.rows) {
        tosac_sparse_rows(&rest, matrix.rows - in_fours, x, matrix.bias ? matrix.bias + in_fours : NULL, y + in_fours);
    }
    if (!tosac_seem_finite(x, matrix.terms) || tosac_reals_met_unusual()) {
        tosac_sparse_in_scalars(matrix, x, y);
    }
}

TOSAC_END_EXACT_FLOATS

#endif
