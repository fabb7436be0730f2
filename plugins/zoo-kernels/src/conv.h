// The short causal convolution: `y_t = bias + Σ_j kernel_j ⊙ history_{t+j}`, where the history is
// the window of earlier inputs and then the new ones.
namespace conv {

struct Problem {
  const float *kernel, *bias, *window, *xs;
  Size batch, time, width, taps, past;

  explicit Problem(Call& call) : kernel(call.input("jw")), bias(call.input("w", true)) {
    taps = call.size('j'), width = call.size('w'), past = taps - 1;
    call.require(taps > 0, "the kernel has at least one tap");
    call.define('p', past);
    window = call.input("bpw"), xs = call.input("btw");
    batch = call.size('b'), time = call.size('t');
  }

  Size work() const { return 8 * batch * time * width * taps; }

  // Row `s` of a sequence's history, or of its gradient.
  template <typename Float>
  INLINE Float* history(Float* window, Float* xs, Size sequence, Size s) const {
    return s < past ? window + (sequence * past + s) * width
                    : xs + (sequence * time + s - past) * width;
  }
};

// `to += a ⊙ b`.
INLINE void add_product(float* to, const float* a, const float* b, Size width) {
  for (Size i = 0, n = width; n > 0; i += kLanes, n -= kLanes) {
    store(to + i, load(to + i, n) + load(a + i, n) * load(b + i, n), n);
  }
}

INLINE void fill(float* to, const float* from, Size width) {
  for (Size i = 0, n = width; n > 0; i += kLanes, n -= kLanes) {
    store(to + i, from ? load(from + i, n) : Vec{}, n);
  }
}

void forward(Call& call) {
  const Problem p(call);
  float* ys = call.output("btw");
  call.parallel(p.batch, p.work(), 0, [&](Size b, float*) {
    for (Size t = 0; t < p.time; ++t) {
      float* y = ys + (b * p.time + t) * p.width;
      fill(y, p.bias, p.width);
      for (Size j = 0; j < p.taps; ++j) {
        add_product(y, p.kernel + j * p.width, p.history(p.window, p.xs, b, t + j), p.width);
      }
    }
  });
}

// The gradients of the kernel and the bias come for each sequence apart.
void backward(Call& call) {
  const Problem p(call);
  const float* d_ys = call.input("btw");
  float *d_kernel = call.output("bjw"), *d_bias = call.output("bw");
  float *d_window = call.output("bpw"), *d_xs = call.output("btw");
  call.parallel(p.batch, 2 * p.work(), 0, [&](Size b, float*) {
    const Size width = p.width;
    float *by_tap = d_kernel + b * p.taps * width, *by_bias = d_bias + b * width;
    fill(by_tap, nullptr, p.taps * width), fill(by_bias, nullptr, width);
    fill(d_window + b * p.past * width, nullptr, p.past * width);
    for (Size t = 0; t < p.time; ++t) {
      const float* dy = d_ys + (b * p.time + t) * width;
      fill(p.history(d_window, d_xs, b, t + p.past), nullptr, width);
      for (Size j = 0; j < p.taps; ++j) {
        add_product(p.history(d_window, d_xs, b, t + j), p.kernel + j * width, dy, width);
        add_product(by_tap + j * width, p.history(p.window, p.xs, b, t + j), dy, width);
      }
      for (Size i = 0, n = width; n > 0; i += kLanes, n -= kLanes) {
        store(by_bias + i, load(by_bias + i, n) + load(dy + i, n), n);
      }
    }
  });
}

}  // namespace conv
