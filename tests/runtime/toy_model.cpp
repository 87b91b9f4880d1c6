// The kernels of a toy language model, for the CPU and for CUDA, with one task a row. Its cache
// holds token ids, and its logits are a hash of all the cache up to the position.
using i64 = long long;

#ifdef __CUDACC__
#define DEVICE __device__
#define KERNEL(name)                                                                             \
  DEVICE void name##_row(Model, i64, void*, void*, void*, i64);                                  \
  extern "C" __global__ void name(void* a, void* b, void* c, void* d, void* e, void* f, void* g, \
                                  void* x, void* y, void* z, i64 width) {                        \
    void* states[] = {a, b, c, d, e, f, g};                                                      \
    name##_row(Model(states, blockIdx.x), blockIdx.x, x, y, z, width);                           \
  }                                                                                              \
  DEVICE void name##_row(Model m, i64 row, void* x, void* y, void* z, i64 width)
#else
#define DEVICE
#define KERNEL(name)                                                                    \
  void name##_row(Model, i64, void*, void*, void*, i64);                                \
  extern "C" void name(void* const* b, const i64* scalars, i64 begin, i64 end, void*) { \
    for (i64 row = begin; row < end; ++row)                                             \
      name##_row(Model(b, row), row, b[7], b[8], b[9], scalars[0]);                     \
  }                                                                                     \
  void name##_row(Model m, i64 row, void* x, void* y, void* z, i64 width)
#endif

// Where the logits tell of the work done, and the ids that misbehave.
enum { PREFILLED, DECODED, WIDTH, COUNTERS, SETS_FLAG = VOCABULARY - 1, MUTE = VOCABULARY - 2 };

// One row's part of each state.
struct Model {
  DEVICE Model(void* const* states, i64 row)
      : cache((int*)states[0] + row * MAX_LENGTH),
        logits((float*)states[1] + row * VOCABULARY),
        token((int*)states[2] + row),
        position((int*)states[3] + row),
        log((int*)states[4] + row * MAX_LENGTH),
        settings((i64*)states[5]),
        flag((int*)states[6]) {}

  DEVICE void run(int id, int at, int counter) {
    if (at >= MAX_LENGTH || id == SETS_FLAG) *flag = 1;
    if (at >= MAX_LENGTH) return;
    cache[at] = id;
    *position = at;
    i64 hash = 0;
    for (int i = 0; i <= at; ++i) hash = (hash * 31 + cache[i] + 1) % 1000003;
    for (int i = COUNTERS; i < VOCABULARY; ++i) logits[i] = i == COUNTERS + hash % CHOICES;
    logits[counter] += 1;
  }

  DEVICE void choose(i64 shift) {
    if (cache[*position] == MUTE) return;
    int best = 0;
    while (logits[COUNTERS + best] == 0) ++best;
    log[++*position] = *token = COUNTERS + (best + shift) % CHOICES;
  }

  int* cache;
  float* logits;
  int *token, *position, *log;
  i64* settings;
  int* flag;
};

KERNEL(prefill) {
  const int *ids = (int*)x + row * width, start = ((int*)y)[row], count = ((int*)z)[row];
  for (int i = 0; i < count; ++i) m.run(ids[i], start + i, PREFILLED);
  m.logits[WIDTH] = width;
}

KERNEL(decode) { m.run(*m.token, *m.position, DECODED); }

KERNEL(greedy) { m.choose(0); }

KERNEL(sample) { m.choose(*m.settings + row); }

KERNEL(configure) {
  const float* settings = (float*)x;
  *m.settings = i64(settings[0] * 2 + settings[1] * 20 + settings[2] * 3) + (*(i64*)y & 0xffff);
}
