std::vector<float> weights(1000);
int step = 0;

elastic_state state;
state.track("weights", tensor_view(weights));
state.track("step", step);

run_elastic(comm, state, [&](auto& current) {
  std::vector<float> gradient(weights.size());
  while (step < 100) {
    std::ranges::fill(gradient, 1.0F);  // From this rank's share of batch `step`.
    current.allreduce(tensor_view(gradient), {.name = "gradient", .op = reduce_op::average});
    std::ranges::transform(weights, gradient, weights.begin(), std::minus());
    if (++step % 10 == 0) {
      state.commit();
    }
  }
}, {.min_size = 2});
assert(weights[0] == -100);
