/* What the mock drivers note about the last launch, for the test to read. */
#include <stddef.h>
#include <string.h>

struct {
  unsigned grid[3], block[3], shared_bytes, dependent;
  void *stream, *context;
  size_t size;
  char parameters[256], symbol[64];
  void **listing;
  size_t cooperative, encodings, launches;
} seen;

static int note_parameters(void **extra, void *pointer_key, void *size_key, void *end) {
  if (extra[0] != pointer_key || extra[2] != size_key || extra[4] != end) return 1;
  seen.size = *(size_t *)extra[3];
  memcpy(seen.parameters, extra[1], seen.size < sizeof seen.parameters ? seen.size : sizeof seen.parameters);
  seen.launches++;
  return 0;
}

/* No real GPU's answer, so that a test can tell who gave it. */
static int blocks_that_fit(int threads, size_t shared_bytes) { return shared_bytes > 50000 ? 1 : 896 / threads; }
