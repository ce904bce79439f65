// Resampling in two passes, along rows and then down columns, with 16-bit weights and a rounding to
// bytes after each. The inner loops are SSE2, which every x86-64 has.
#include <emmintrin.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "image/pixels.h"

enum { PRECISION_LIMIT = 22 };

// Output i is the sum over j < taps of weights[i][j] * input[first[i] + j], over 2^precision.
typedef struct {
  int taps;  // an even number, which may reach one past the input with a weight of 0
  int precision;
  int *first;
  int16_t *weights;
} filter;

// Keys' kernel, with a = -0.5.
static double cubic(double x) {
  x = fabs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

typedef struct {
  int first, count;
} reach;

static reach reach_of(int output, double scale, int input_size) {
  double center = scale * (output + 0.5), support = 2 * fmax(scale, 1);
  int first = MAX((int)(center - support + 0.5), 0);
  return (reach){first, MIN((int)(center + support + 0.5), input_size) - first};
}

// Sets `out` to an output's weights, which add up to 1, and returns the greatest.
static double weigh(int output, double scale, reach inputs, double *out) {
  double center = scale * (output + 0.5), narrowing = 1 / fmax(scale, 1), total = 0, greatest = 0;
  for (int j = 0; j < inputs.count; j++) {
    total += out[j] = cubic((j + inputs.first - center + 0.5) * narrowing);
  }
  for (int j = 0; j < inputs.count; j++) greatest = fmax(greatest, out[j] /= total);
  return greatest;
}

static filter filter_create(int input_size, int output_size) {
  double scale = (double)input_size / output_size, greatest = 0;
  int most_inputs = 1;
  for (int i = 0; i < output_size; i++) {
    most_inputs = MAX(most_inputs, reach_of(i, scale, input_size).count);
  }
  filter self = {.taps = ROUND_UP(most_inputs, 2), .first = NEW_ARRAY(int, output_size)};
  size_t count = (size_t)output_size * self.taps;
  double *exact = NEW_ARRAY(double, count);
  for (int i = 0; i < output_size; i++) {
    reach inputs = reach_of(i, scale, input_size);
    self.first[i] = MIN(inputs.first, input_size - most_inputs);
    double *own = exact + (size_t)i * self.taps + inputs.first - self.first[i];
    greatest = fmax(greatest, weigh(i, scale, inputs, own));
  }
  while (self.precision < PRECISION_LIMIT &&
         lround(ldexp(greatest, self.precision + 1)) <= INT16_MAX) {
    self.precision++;
  }
  self.weights = NEW_ARRAY(int16_t, count);
  for (size_t i = 0; i < count; i++) {
    self.weights[i] = (int16_t)lround(ldexp(exact[i], self.precision));
  }
  free(exact);
  return self;
}

static __m128i two_weights(const int16_t *weights) {
  return _mm_shuffle_epi32(_mm_loadu_si32(weights), 0);
}

static __m128i half_a_step(const filter *self) {
  return _mm_set1_epi32(1 << self->precision >> 1);
}

// Divides eight sums by 2^precision, and packs them into 16 bits each.
static __m128i scale_down(const filter *self, __m128i low, __m128i high) {
  __m128i shift = _mm_cvtsi32_si128(self->precision);
  return _mm_packs_epi32(_mm_sra_epi32(low, shift), _mm_sra_epi32(high, shift));
}

// Adds to four sums in `low` and four in `high`. `pairs` has the two bytes of each in turn.
static void add_pairs(__m128i pairs, __m128i weights, __m128i *low, __m128i *high) {
  __m128i zero = _mm_setzero_si128();
  *low = _mm_add_epi32(*low, _mm_madd_epi16(_mm_unpacklo_epi8(pairs, zero), weights));
  *high = _mm_add_epi32(*high, _mm_madd_epi16(_mm_unpackhi_epi8(pairs, zero), weights));
}

static __m128i two_pixels(const uint8_t *first) {
  return _mm_unpacklo_epi8(_mm_loadu_si32(first), _mm_loadu_si32(first + 3));
}

// Two rows at a time, as they share weights. Each pixel is stored as four bytes, and the next pixel
// overwrites the fourth.
static void resample_rows(filter self, const rgb_image *from, const rgb_image *to) {
  size_t row_bytes = 3 * (size_t)to->width;
  uint8_t *upper_out = allocate(2, row_bytes + 1), *lower_out = upper_out + row_bytes + 1;
  for (int y = 0; y < to->height; y += 2) {
    int lower_y = MIN(y + 1, to->height - 1);
    const uint8_t *upper = rgb_image_row(from, y), *lower = rgb_image_row(from, lower_y);
    const int16_t *weights = self.weights;
    for (ptrdiff_t x = 0, width = to->width; x < width; x++) {
      __m128i upper_sums = half_a_step(&self), lower_sums = upper_sums;
      for (ptrdiff_t j = 0, at = 3L * self.first[x]; j < self.taps; j += 2, at += 6, weights += 2) {
        add_pairs(_mm_unpacklo_epi64(two_pixels(upper + at), two_pixels(lower + at)),
                  two_weights(weights), &upper_sums, &lower_sums);
      }
      __m128i both = scale_down(&self, upper_sums, lower_sums);
      both = _mm_packus_epi16(both, both);
      _mm_storeu_si32(upper_out + 3 * x, both);
      _mm_storeu_si32(lower_out + 3 * x, _mm_srli_epi64(both, 32));
    }
    memcpy(rgb_image_row(to, y), upper_out, row_bytes);
    memcpy(rgb_image_row(to, lower_y), lower_out, row_bytes);
  }
  free(upper_out);
}

// Sixteen bytes at a time. The next row overwrites what is stored past a row's end.
static void resample_columns(filter self, const rgb_image *from, const rgb_image *to) {
  ptrdiff_t row_bytes = 3L * to->width;
  for (int y = 0; y < to->height; y++) {
    const int16_t *weights = self.weights + (size_t)y * self.taps;
    const uint8_t *top = rgb_image_row(from, self.first[y]);
    ptrdiff_t last = from->height - 1 - self.first[y];
    uint8_t *out = rgb_image_row(to, y);
    for (ptrdiff_t x = 0; x < row_bytes; x += sizeof(__m128i)) {
      __m128i half = half_a_step(&self), sums[4] = {half, half, half, half};
      for (ptrdiff_t j = 0; j < self.taps; j += 2) {
        __m128i upper = _mm_loadu_si128((const __m128i *)(top + j * row_bytes + x));
        __m128i lower = _mm_loadu_si128((const __m128i *)(top + MIN(j + 1, last) * row_bytes + x));
        add_pairs(_mm_unpacklo_epi8(upper, lower), two_weights(weights + j), &sums[0], &sums[1]);
        add_pairs(_mm_unpackhi_epi8(upper, lower), two_weights(weights + j), &sums[2], &sums[3]);
      }
      _mm_storeu_si128((__m128i *)(out + x), _mm_packus_epi16(scale_down(&self, sums[0], sums[1]),
                                                              scale_down(&self, sums[2], sums[3])));
    }
  }
}

// Either the width or the height is new.
static void resample(rgb_image *self, int width, int height) {
  bool is_along_rows = width != self->width;
  filter taps =
      is_along_rows ? filter_create(self->width, width) : filter_create(self->height, height);
  rgb_image resized = rgb_image_create(width, height);
  (is_along_rows ? resample_rows : resample_columns)(taps, self, &resized);
  free(taps.first);
  free(taps.weights);
  free(self->bytes);
  *self = resized;
}

void rgb_image_resize(rgb_image *self, int width, int height) {
  if (width != self->width) resample(self, width, self->height);
  if (height != self->height) resample(self, width, height);
}
