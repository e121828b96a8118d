// The C ABI of the kernels that notice a changed weight, and remake its cached copies.
#pragma once

#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  // The most weights that one launch checks for changes, by comparing their fingerprints (hashes of a few
  // samples) with those of their cached quantized copies. It is also the most FP8 copies that one launch
  // remakes for AdamW.
  PK_WATCHED_TENSORS = 32,
  // The size of one of the samples that a fingerprint hashes, and the number of samples that a thread loads
  // at once.
  PK_SAMPLE_BYTES = 32,
  PK_SAMPLES_PER_THREAD = 4,
};

// A tensor that is checked for changes by its fingerprint, which is a hash of samples of its bytes. The
// fields from `bytes` to `row_step` say where the samples lie, as `Sample` in src/format/fingerprint.rs does.
// `salt` is mixed into the hash, and carries what the host knows of changes, such as the count of writes.
// `fingerprint` points to the result of the last check.
typedef struct {
  const uint8_t* data;
  int64_t bytes;
  uint32_t samples;
  uint32_t row_pieces;
  int64_t row_bytes;
  uint64_t row_step;
  uint64_t salt;
  uint64_t* fingerprint;
} PkWatched;

// Computes each tensor's fingerprint, stores it over the old one, and copies it to `found`. `changed` gets a
// flag for each tensor whose fingerprint differs, and `any_changed` one flag for all. If `expected` is not
// null and the old fingerprints all equal it, they are kept and no tensor is read.
typedef struct {
  PkWatched tensors[PK_WATCHED_TENSORS];
  int32_t count;
  const uint64_t* expected;
  uint64_t* partials;
  uint64_t* found;
  int32_t* changed;
  int32_t* any_changed;
} PkFindChanges;

// `partials` is scratch memory, with room for `grid` sums for each tensor.
int pk_find_changes(const PkFindChanges* job, int32_t grid, void* stream);

// Rounds weights that have any strides to contiguous BF16. Each expert has `target_rows` rows in the target,
// of which the first `rows` are written. The kernel does nothing if the flag at `only_if` is zero.
typedef struct {
  PkValues source;
  int64_t strides[3];
  uint16_t* bf16;
  int32_t experts;
  int32_t rows;
  int32_t width;
  int32_t target_rows;
  const int32_t* only_if;
} PkPackWeights;

int pk_pack_weights(const PkPackWeights* job, int32_t grid, void* stream);

// A weight, and the E4M3 copy that AdamW keeps of it.
typedef struct {
  PkValues weight;
  int64_t count;
  uint8_t* codes;
  float* scale;
  float* amax;
} PkFp8Copy;

// Remakes each copy whose flag in `changed` is set. The copy gets its weight's amax, the scale (amax +
// least_range) * scale_per_range, and E4M3 codes under that scale.
typedef struct {
  PkFp8Copy copies[PK_WATCHED_TENSORS];
  int32_t count;
  const int32_t* changed;
  float least_range;
  float scale_per_range;
} PkFp8Copies;

int pk_recast_fp8_copies(const PkFp8Copies* job, int32_t grid, void* stream);

#ifdef __cplusplus
}
#endif
